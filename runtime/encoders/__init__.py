"""Convert raw table cells to features, with one `Encoder` subclass for each column kind."""
