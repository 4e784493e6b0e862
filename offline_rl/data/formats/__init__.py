"""One reader for each format. Each gives an ArrayFile, and none ever unpickles."""
