"""Transductive test accuracy with a 60/20/20 split, beside the published figures of tuned GNNs.

Each seed draws its own split. The published figure is the best of the GCN, GraphSAGE and GAT of
Luo, Shi and Wu (2024), on their one split.
"""

import click

from .common import format_mean_percent, print_header, print_row, train_with_seeds

_PUBLISHED_ACCURACIES = {
    "amazon-photo": 96.78,
    "amazon-computers": 94.09,
    "coauthor-cs": 96.38,
    "coauthor-physics": 97.46,
}


@click.command(help=__doc__)
@click.argument("dataset_names", nargs=-1, type=click.Choice(list(_PUBLISHED_ACCURACIES)))
@click.option("--seeds", "seed_count", default=3)
def main(dataset_names: tuple[str, ...], seed_count: int) -> None:
    print_header("dataset", "cmlp", "predictions.parquet", "tuned GNN, published")
    for name in dataset_names or _PUBLISHED_ACCURACIES:
        runs = train_with_seeds(name, range(seed_count), train_share=0.6, val_share=0.2)
        accuracies = (
            format_mean_percent([run[key] for run in runs])
            for key in ("test_accuracy", "predictions_accuracy")
        )
        print_row(name, *accuracies, _PUBLISHED_ACCURACIES[name])


if __name__ == "__main__":
    main()
