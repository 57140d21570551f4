// The cost model's coefficients, fitted on an H100. `python -m bench.fit` rewrites the values.

// Microseconds.
SPLITK_COST(kLaunch, 1.56)
SPLITK_COST(kStartWgmma, 0.548)
SPLITK_COST(kStartStaged, 0.625)
SPLITK_COST(kStartGemv, 0.404)
SPLITK_COST(kRoundTrip, 0.571)
SPLITK_COST(kGemvRoundTrip, 1.63)
SPLITK_COST(kPerBlock, 0.0013)
SPLITK_COST(kSharedMultiprocessor, 0.00124)
SPLITK_COST(kCluster, 0.000524)
SPLITK_COST(kPair, 0.954)
SPLITK_COST(kPerRank, 0.000501)
SPLITK_COST(kPerSource, 0.0142)
SPLITK_COST(kCollect, 0.544)
SPLITK_COST(kMirror, 0.22)
SPLITK_COST(kInboxOverlap, 0.646)
SPLITK_COST(kReduce, 0.677)
SPLITK_COST(kReduceRound, 0.1)

// Microseconds per megabyte, of the chip or of one multiprocessor.
SPLITK_COST(kMemory, 0.306)
SPLITK_COST(kL2, 0.0599)
SPLITK_COST(kL2Share, 0.0349)
SPLITK_COST(kPort, 2.09)
SPLITK_COST(kRemote, 38)
SPLITK_COST(kOutputDown, 19)
SPLITK_COST(kOutputAcross, 64)
SPLITK_COST(kDump, 17.1)
SPLITK_COST(kWorkspace, 0.291)
SPLITK_COST(kLocalTotal, 51.2)

// Shares of the time in memory.
SPLITK_COST(kShortLines, 0.0407)
SPLITK_COST(kOverhang, 0.0209)
SPLITK_COST(kRereads, 0.0331)
SPLITK_COST(kUneven, 0.151)
SPLITK_COST(kCrowding, 0.0317)
SPLITK_COST(kClustered, 0.000269)

// The shares that copies to ill-placed lines add to the time in L2.
SPLITK_COST(kIncongruent, 1.2)
SPLITK_COST(kStraddling, 0.718)

// Cycles.
SPLITK_COST(kBoxLine, 1.7)
SPLITK_COST(kStraddlingLine, 1.03)
SPLITK_COST(kPaddedLine, 2.12)
SPLITK_COST(kBulkLine, 13.8)
SPLITK_COST(kChunkPass, 2.05)
SPLITK_COST(kChunkLine, 31)
SPLITK_COST(kLoadStage, 2.41)
SPLITK_COST(kWgmmaColumn, 0.31)
SPLITK_COST(kWgmmaStep, 0.114)
SPLITK_COST(kWgmmaLatency, 19.6)
SPLITK_COST(kWidenWgmma, 34)
SPLITK_COST(kWidenLatency, 8.28)
SPLITK_COST(kRewriteLine, 0.778)
SPLITK_COST(kRewriteStep, 8.13)
SPLITK_COST(kRewriteLatency, 145)
SPLITK_COST(kSplitLatency, 77.5)
SPLITK_COST(kSplitColumn, 0.564)
SPLITK_COST(kMmaHalf, 0.983)
SPLITK_COST(kMmaTf32, 9.1)
SPLITK_COST(kMmaTf32x3, 57.5)
SPLITK_COST(kMmaDouble, 44.9)
SPLITK_COST(kWiden, 12.9)
SPLITK_COST(kRound, 2.12)
SPLITK_COST(kSplit, 2.31)
SPLITK_COST(kLoadIssue, 1)
SPLITK_COST(kSharedLoad, 0.453)
SPLITK_COST(kStepIssue, 0.124)
SPLITK_COST(kStepLatency, 51.1)
SPLITK_COST(kBranches, 92)
SPLITK_COST(kStageLatency, 160)
SPLITK_COST(kFmaPacked, 42.6)
SPLITK_COST(kFmaScalar, 76.1)
SPLITK_COST(kFmaDouble, 61)
SPLITK_COST(kFmaStage, 349)
SPLITK_COST(kGemvLoad, 17)

// The share of one stage's work that nothing overlaps, at the start or at the end.
SPLITK_COST(kFirstLoad, 2.79)
SPLITK_COST(kLastMath, 0.982)

// The share of one lap of the ring that is lost.
SPLITK_COST(kLapMemory, 0.000622)
SPLITK_COST(kLapWgmma, 0.42)
SPLITK_COST(kLapStaged, 0.296)

// The share of a symmetric f64 tile that the busiest scheduler computes.
SPLITK_COST(kTriangle, 0.8)

// The power of the norm that blends the times of the chip's parts.
SPLITK_COST(kBlend, 2.71)
SPLITK_COST(kBlendWgmma, 2.89)
