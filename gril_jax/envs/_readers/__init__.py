"""Other tools' formats: Cassandra's .pomdp and .mdp files, and Gymnasium's tables."""
