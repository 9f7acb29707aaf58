"""The components of cMLPs: the MLP, its three contrastive losses and the positive sampler.

Equation numbers refer to "Multi-grained contrastive-learning driven MLPs for node classification"
(Scientific Reports, 2025, doi 10.1038/s41598-025-19189-y).
"""
