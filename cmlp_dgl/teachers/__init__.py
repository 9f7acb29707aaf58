"""The default recipe's teachers: models that use the graph to label nodes, and are not exported."""
