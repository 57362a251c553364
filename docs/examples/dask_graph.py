"""A Dask graph computed on a Pool: the commonest 6-mers of a genome. Usage: dask_graph.py GENOME.fa ORG"""

import sys
from pathlib import Path

import dask.bag

from lidc_agent import Pool

K, PIECE = 6, 2000


def kmers(piece):
    return [piece[start : start + K] for start in range(len(piece) - K + 1)]


if __name__ == "__main__":
    genome = "".join(Path(sys.argv[1]).read_text().splitlines()[1:])
    pieces = [genome[start : start + PIECE + K - 1] for start in range(0, len(genome), PIECE)]
    counts = dask.bag.from_sequence(pieces, npartitions=12).map(kmers).flatten().frequencies()
    # Dask's tasks return its own objects, so the org that runs them has to be trusted.
    with Pool(4, mem="512MiB", trust=[sys.argv[2]]) as pool:
        for kmer, count in counts.topk(5, key=lambda pair: pair[::-1]).compute(scheduler=pool):
            print(kmer, count)
