// The cost model's constants. `python -m bench.planner.fit --write` fits them to the sweeps in bench/planner/sweeps.

// Microseconds.
SPLITK_COST(kLaunch, 2.04)  // To launch a kernel, and for its first bytes to arrive.
SPLITK_COST(kBlockLaunch, 0.00129)  // To start each block.
SPLITK_COST(kWarpLaunch, 0.0362)  // For each of a block's warps to start and pass its first barrier.
SPLITK_COST(kClusterLaunch, 0.0293)  // For each of a cluster's blocks, which all wait for the last.
SPLITK_COST(kLatency, 0.61)  // A round trip to memory, or around a cluster.
SPLITK_COST(kPut, 0.0454)  // For a warp to put one fragment in the reduction buffer.
SPLITK_COST(kCollect, 0.413)  // For a warp to add one fragment's sources and store the sum.
SPLITK_COST(kReduceKernel, 0.95)  // From the end of the first kernel to the end of the second.

// Gigabytes a second, of the whole chip.
SPLITK_COST(kL2Rate, 14700)  // Of lines that start where L2's do.
SPLITK_COST(kMisalignedRate, 6170)  // Of lines that agree with L2's only modulo 16 bytes.
SPLITK_COST(kWorkspaceRate, 3780)  // Written to L2 and read back.

// Gigabytes a second, of one multiprocessor.
SPLITK_COST(kStoreRate, 62.1)  // Of sums, along the axis that is contiguous, to L2 or to another block.
SPLITK_COST(kScatterRate, 20.9)  // Of results, across that axis.

// Shares.
SPLITK_COST(kMemoryEfficiency, 0.988)  // Of the memory's peak rate.
SPLITK_COST(kDrift, 0.48)  // Of the bytes that blocks share, those that memory delivers again, at worst.
SPLITK_COST(kQueueing, 0.0654)  // Of memory's time, what is lost with half of L2's size in flight.
SPLITK_COST(kLastLap, 0.119)  // Of a ring's stages, those that land together at the end and are multiplied late.

// Bytes.
SPLITK_COST(kBurstOverhead, 3.18)  // What memory could have delivered while it moves on to the next line.

// Cycles.
SPLITK_COST(kTmaLine, 1.87)  // For TMA to move 128 bytes of a box, or fewer.
SPLITK_COST(kBulkCopy, 39.8)  // For a warp to start one bulk copy.
SPLITK_COST(kCpAsync, 79.7)  // For a warp to start the cp.async of four short lines.
SPLITK_COST(kWavefront, 0.474)  // For shared memory to serve one pass over its banks.
SPLITK_COST(kMmaSync, 5.79)  // For a tensor core to run one mma.sync of 16 x 8 x 32 bytes.
SPLITK_COST(kTurn, 74.9)  // The latency of a main loop's turn: its branch and its first loads.
SPLITK_COST(kBarrier, 224)  // For computing warps to pass a barrier.

// The parts of the chip work at once, so their times add as a norm of this power. Perfect overlap would be infinite.
SPLITK_COST(kOverlap, 2.45)
