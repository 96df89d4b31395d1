"""From a graph to a plan of launches. Nothing here touches a GPU."""
