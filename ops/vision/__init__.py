"""The ops of torchvision, which is never imported: a graph names them, and that is enough."""
