"""The data that training may read, the objectives, and the loop that trains every network."""
