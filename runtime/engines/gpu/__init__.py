"""Prediction on a CUDA device. Imported only once a GPU is used."""
