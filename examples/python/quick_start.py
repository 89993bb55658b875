import numpy

import shardwright as sw

rows, columns = sw.Layout([4], "Shard(0)"), sw.Layout([4], "Shard(1)")


def main(group: sw.Group) -> list[float]:
    x = numpy.full((2, 8), float(group.rank))  # 2 x 8 on each rank
    y = sw.redistribute(group, x, (8, 8), rows, columns)  # 8 x 2
    return list(y[:, 0].tolist())


if __name__ == "__main__":
    print(sw.launch(4, main)[0])
