"""Pretrained text models. They need the `text` extra, which is imported on first use."""
