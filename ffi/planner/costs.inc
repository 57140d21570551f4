// The cost model's constants. `python -m bench.planner.fit --write` fits them to the sweeps in bench/planner/sweeps.

// Microseconds.
SPLITK_COST(kLaunch, 2.09)  // To launch a kernel, and for its first bytes to arrive.
SPLITK_COST(kBlockLaunch, 0.00124)  // To start each block.
SPLITK_COST(kWarpLaunch, 0.0359)  // For each of a block's warps to start and pass its first barrier.
SPLITK_COST(kClusterLaunch, 0.0315)  // For each of a cluster's blocks, which all wait for the last.
SPLITK_COST(kLatency, 0.673)  // A round trip to memory, or around a cluster.
SPLITK_COST(kPut, 0.048)  // For a warp to put one fragment in the reduction buffer.
SPLITK_COST(kCollect, 0.376)  // For a warp to add one fragment's sources and store the sum.
SPLITK_COST(kReduceKernel, 0.929)  // From the end of the first kernel to the end of the second.

// Gigabytes a second, of the whole chip.
SPLITK_COST(kL2Rate, 13800)  // Of lines that start where L2's do.
SPLITK_COST(kMisalignedRate, 5810)  // Of lines that agree with L2's only modulo 16 bytes.
SPLITK_COST(kWorkspaceRate, 3510)  // Written to L2 and read back.

// Gigabytes a second, of one multiprocessor.
SPLITK_COST(kStoreRate, 56.8)  // Of sums, along the axis that is contiguous, to L2 or to another block.
SPLITK_COST(kScatterRate, 19.7)  // Of results, across that axis.

// Shares.
SPLITK_COST(kMemoryEfficiency, 0.996)  // Of the memory's peak rate.
SPLITK_COST(kDrift, 0.528)  // Of the bytes that blocks share, those that memory delivers again, at worst.
SPLITK_COST(kQueueing, 0.0893)  // Of memory's time, what is lost with half of L2's size in flight.
SPLITK_COST(kLastLap, 0.0657)  // Of a ring's stages, those that land together at the end and are multiplied late.

// Bytes.
SPLITK_COST(kBurstOverhead, 3.52)  // What memory could have delivered while it moves on to the next line.

// Cycles.
SPLITK_COST(kTmaLine, 1.94)  // For TMA to move 128 bytes of a box, or fewer.
SPLITK_COST(kBulkCopy, 41.7)  // For a warp to start one bulk copy.
SPLITK_COST(kCpAsync, 85.5)  // For a warp to start the cp.async of four short lines.
SPLITK_COST(kWavefront, 0.491)  // For shared memory to serve one pass over its banks.
SPLITK_COST(kMmaSync, 5.94)  // For a tensor core to run one mma.sync of 16 x 8 x 32 bytes.
SPLITK_COST(kTurn, 82.7)  // The latency of a main loop's turn: its branch and its first loads.
SPLITK_COST(kBarrier, 239)  // For computing warps to pass a barrier.

// The parts of the chip work at once, so their times add as a norm of this power. Perfect overlap would be infinite.
SPLITK_COST(kOverlap, 2.56)

// The kernels that read codes are short of instructions and not of bytes, and have constants of their own.
SPLITK_COST(kCodeHeadStart, 1.4)  // Microseconds, taken off: the fixed part of what the next four add.
SPLITK_COST(kCodePrologue, 0.889)  // Microseconds for each further block on one multiprocessor.
SPLITK_COST(kCodeStage, 0.207)  // Microseconds for each stage of the first lap.
SPLITK_COST(kCodeSource, 0.0111)  // Microseconds for each warp along K, in a cluster, whose sums a result adds.
SPLITK_COST(kCodeWorkspace, 0.389)  // Microseconds that the reduce kernel takes beyond its usual time.
SPLITK_COST(kCodeBurstOverhead, 17)  // Bytes, as kBurstOverhead. The tables have short lines too.
SPLITK_COST(kCodeIssue, 0.842)  // Cycles for a scheduler to issue one counted instruction.
SPLITK_COST(kCodeStall, 0.644)  // Cycles that its warp then waits.
SPLITK_COST(kCodeTurn, 122)  // Cycles, as kTurn.
