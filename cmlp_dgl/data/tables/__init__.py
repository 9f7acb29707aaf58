"""Read node and edge tables into a `Dataset`, and write predictions as tables.

`node_table.read_dataset` is the entry point for training. `reading.open_table` opens any supported
source as a stream of Arrow batches, and `writing.write_batches` writes one.
"""
