// The cost model's coefficients, fitted on an H100. `python -m bench.fit` rewrites the values.

// Microseconds.
SPLITK_COST(kLaunch, 1.37)
SPLITK_COST(kStartWgmma, 0.334)
SPLITK_COST(kStartStaged, 1.11)
SPLITK_COST(kStartGemv, 4.52)
SPLITK_COST(kRoundTrip, 0.388)
SPLITK_COST(kGemvRoundTrip, 1.09)
SPLITK_COST(kPerBlock, 0.00131)
SPLITK_COST(kSharedMultiprocessor, 0.109)
SPLITK_COST(kCluster, 0.043)
SPLITK_COST(kPerRank, 0.0452)
SPLITK_COST(kPerSource, 0.00617)
SPLITK_COST(kCollect, 0.118)
SPLITK_COST(kMirror, 0.201)
SPLITK_COST(kInboxOverlap, 0.816)
SPLITK_COST(kReduce, 1.19)
SPLITK_COST(kReduceRound, 0.127)

// Microseconds per megabyte, of the chip or of one multiprocessor.
SPLITK_COST(kMemory, 0.298)
SPLITK_COST(kL2, 0.168)
SPLITK_COST(kPort, 2.46)
SPLITK_COST(kRemote, 32.1)
SPLITK_COST(kOutput, 31)
SPLITK_COST(kDump, 22.4)
SPLITK_COST(kWorkspace, 0.205)
SPLITK_COST(kLocalTotal, 48.3)

// Shares of the time in memory.
SPLITK_COST(kShortLines, 0.0152)
SPLITK_COST(kOverhang, 0.0299)
SPLITK_COST(kRereads, 0.0942)
SPLITK_COST(kCrowding, 0.00698)

// Cycles.
SPLITK_COST(kBoxLine, 1.66)
SPLITK_COST(kBulkLine, 24.9)
SPLITK_COST(kChunkPass, 18.8)
SPLITK_COST(kChunkLine, 17.3)
SPLITK_COST(kLoadStage, 98.2)
SPLITK_COST(kWgmmaColumn, 0.401)
SPLITK_COST(kWgmmaStep, 6.44)
SPLITK_COST(kWgmmaLatency, 11.4)
SPLITK_COST(kMmaHalf, 3.8)
SPLITK_COST(kMmaTf32, 7.22)
SPLITK_COST(kMmaTf32x3, 51.2)
SPLITK_COST(kMmaDouble, 39.9)
SPLITK_COST(kWiden, 18.1)
SPLITK_COST(kRound, 12.8)
SPLITK_COST(kSplit, 10.3)
SPLITK_COST(kLoadIssue, 0.925)
SPLITK_COST(kSharedLoad, 0.431)
SPLITK_COST(kStepIssue, 15.4)
SPLITK_COST(kStepLatency, 165)
SPLITK_COST(kStageLatency, 149)
SPLITK_COST(kFmaPacked, 44.2)
SPLITK_COST(kFmaScalar, 88.9)
SPLITK_COST(kFmaDouble, 34.1)
SPLITK_COST(kFmaStage, 405)
SPLITK_COST(kGemvLoad, 10)

// The share of one stage's work that nothing overlaps, at the start or at the end.
SPLITK_COST(kFirstLoad, 0.572)
SPLITK_COST(kLastMath, 2.01)

// The power of the norm that blends the times of the chip's parts.
SPLITK_COST(kBlend, 3.21)
