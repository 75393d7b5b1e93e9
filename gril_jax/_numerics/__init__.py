"""Records of arrays, timelines, random streams and samplers."""
