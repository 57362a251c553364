"""The program that a framework sends to a cluster. It needs only Python, cloudpickle and msgpack, which go with it."""
