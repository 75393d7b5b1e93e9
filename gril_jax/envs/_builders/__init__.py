"""Build classes from arrays, functions, files and other libraries."""
