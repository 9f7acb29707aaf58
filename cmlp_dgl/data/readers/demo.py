"""Generate the "demo" dataset: a homophilous citation graph with bag-of-words features."""

import numpy as np
import scipy.sparse as sp

_TOPICS = ("databases", "graphics", "learning", "networks", "theory")
_TOPIC_VOCABULARY_SIZE = 160
_WORDS_PER_PAPER = 20
_CITATIONS_PER_PAPER = 3


def generate_citation_graph(node_count: int = 2000) -> tuple[sp.csr_matrix, np.ndarray, np.ndarray]:
    """Return word counts, citations of shape (2, edge_count), and each paper's topic name.

    A paper's words and citations are biased toward its topic. The result is deterministic.
    """
    rng = np.random.default_rng(7)
    topic_count = len(_TOPICS)
    nodes = np.arange(node_count)
    paper_topics = nodes % topic_count

    def sample_topics(same_topic_probability: float, sample_count: int) -> np.ndarray:
        """Return each paper's topic with the given probability, else a uniformly random one."""
        shape = (node_count, sample_count)
        random_topics = rng.integers(topic_count, size=shape)
        is_same_topic = rng.random(shape) < same_topic_probability
        return np.where(is_same_topic, paper_topics[:, None], random_topics)

    word_topics = sample_topics(0.35, _WORDS_PER_PAPER)
    word_offsets = rng.integers(_TOPIC_VOCABULARY_SIZE, size=word_topics.shape)
    word_indices = (word_topics * _TOPIC_VOCABULARY_SIZE + word_offsets).ravel()
    features = sp.csr_matrix(
        (np.ones(word_indices.size, np.float32), (nodes.repeat(_WORDS_PER_PAPER), word_indices)),
        shape=(node_count, topic_count * _TOPIC_VOCABULARY_SIZE),
    )
    # Squaring favors the first papers of each topic, which become hubs.
    quantiles = rng.random((node_count, _CITATIONS_PER_PAPER)) ** 2
    ranks_in_topic = (quantiles * (node_count // topic_count)).astype(int)
    cited_nodes = ranks_in_topic * topic_count + sample_topics(0.8, _CITATIONS_PER_PAPER)
    edges = np.stack([nodes.repeat(_CITATIONS_PER_PAPER), cited_nodes.ravel()])
    return features, edges, np.array(_TOPICS)[paper_topics]
