// The cost model's coefficients, fitted on an H100. `python -m bench.fit` rewrites the values.

// Microseconds.
SPLITK_COST(kLaunch, 1.88)
SPLITK_COST(kStartWgmma, 0.176)
SPLITK_COST(kStartStaged, 0.41)
SPLITK_COST(kStartGemv, 0.746)
SPLITK_COST(kRoundTrip, 0.577)
SPLITK_COST(kGemvRoundTrip, 1.01)
SPLITK_COST(kPerBlock, 0.00187)
SPLITK_COST(kSharedMultiprocessor, 0.00356)
SPLITK_COST(kCluster, 0.00249)
SPLITK_COST(kPair, 0.0282)
SPLITK_COST(kPerRank, 0.0033)
SPLITK_COST(kPerSource, 0.0139)
SPLITK_COST(kCollect, 0.3)
SPLITK_COST(kMirror, 0.239)
SPLITK_COST(kInboxOverlap, 0.813)
SPLITK_COST(kReduce, 1.32)
SPLITK_COST(kReduceRound, 0.05)

// Microseconds per megabyte, of the chip or of one multiprocessor.
SPLITK_COST(kMemory, 0.274)
SPLITK_COST(kL2, 0.117)
SPLITK_COST(kL2Share, 0.101)
SPLITK_COST(kPort, 1.78)
SPLITK_COST(kRemote, 23.9)
SPLITK_COST(kOutputDown, 29.7)
SPLITK_COST(kOutputAcross, 99.4)
SPLITK_COST(kDump, 19.2)
SPLITK_COST(kWorkspace, 0.223)
SPLITK_COST(kLocalTotal, 61)

// Shares of the time in memory.
SPLITK_COST(kShortLines, 0.0743)
SPLITK_COST(kOverhang, 0.0073)
SPLITK_COST(kRereads, 0.133)
SPLITK_COST(kCrowding, 0.00542)
SPLITK_COST(kClustered, 0.000752)

// Cycles.
SPLITK_COST(kBoxLine, 2.52)
SPLITK_COST(kPaddedLine, 2.05)
SPLITK_COST(kBulkLine, 17.2)
SPLITK_COST(kChunkPass, 8.31)
SPLITK_COST(kChunkLine, 22)
SPLITK_COST(kLoadStage, 3.15)
SPLITK_COST(kWgmmaColumn, 0.113)
SPLITK_COST(kWgmmaStep, 0.415)
SPLITK_COST(kWgmmaLatency, 1.72)
SPLITK_COST(kMmaHalf, 1.13)
SPLITK_COST(kMmaTf32, 4.52)
SPLITK_COST(kMmaTf32x3, 53.2)
SPLITK_COST(kMmaDouble, 31.1)
SPLITK_COST(kWiden, 14)
SPLITK_COST(kRound, 12.5)
SPLITK_COST(kSplit, 7.7)
SPLITK_COST(kLoadIssue, 2.12)
SPLITK_COST(kSharedLoad, 0.415)
SPLITK_COST(kStepIssue, 0.931)
SPLITK_COST(kStepLatency, 83.3)
SPLITK_COST(kStageLatency, 198)
SPLITK_COST(kFmaPacked, 37.7)
SPLITK_COST(kFmaScalar, 68.4)
SPLITK_COST(kFmaDouble, 55.4)
SPLITK_COST(kFmaStage, 396)
SPLITK_COST(kGemvLoad, 16.8)

// The share of one stage's work that nothing overlaps, at the start or at the end.
SPLITK_COST(kFirstLoad, 3.3)
SPLITK_COST(kLastMath, 1.22)

// The share of one lap of the ring that is lost.
SPLITK_COST(kLapMemory, 0.00845)
SPLITK_COST(kLapWgmma, 3.59)
SPLITK_COST(kLapStaged, 0.33)

// The share of a symmetric f64 tile that the busiest scheduler computes.
SPLITK_COST(kTriangle, 1.35)

// The power of the norm that blends the times of the chip's parts.
SPLITK_COST(kBlend, 2.15)
SPLITK_COST(kBlendWgmma, 2.79)
