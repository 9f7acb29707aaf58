"""Fit the link model of `export --links`: a vector per id, and a network that pools them.

A node's links are the ids that it is connected to. A *space* is one set of such ids: the graph's
nodes, or one entity type. A *target* is one id of a space. A *channel* pools a node's links in one
space, optionally restricted to one edge type or direction.
"""
