"""FlatBuffers and the containers around them, which both kinds of file share."""
