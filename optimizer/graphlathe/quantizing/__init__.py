"""One quantizer, on our graph, for every back end."""
