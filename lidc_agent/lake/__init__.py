"""The lake: named datasets and results, stored by content and verified whenever they move.

`catalog` maps a name to a content, `contents` maps that to files in `blobs`, and `cache` evicts unused copies. Data
comes in through `upload`, is found through `resolve`, and moves between agents through `transfer`.
`access` decides who may read it.
"""
