"""The graph, and the file formats that hold it. Imports nothing else of ours."""
