"""Classify three synthetic papers with the demo model: python examples/predict_demo.py MODEL"""

import sys

import numpy as np

from runtime import Predictor

predictor = Predictor(sys.argv[1])
# In the demo data, each topic favors a contiguous range of 160 words.
papers = np.zeros((3, predictor.num_features), np.float32)
for row_index, topic in enumerate((0, 2, 4)):
    papers[row_index, 160 * topic : 160 * topic + 12] = 1

labels = predictor.predict(papers)
for label, probabilities in zip(labels, predictor.predict_proba(papers), strict=True):
    print(f"{label}: {probabilities.max():.1%}")
