// The cost model's coefficients, fitted on an H100. `python -m bench.fit` rewrites the values.

// Microseconds.
SPLITK_COST(kLaunch, 1.57)
SPLITK_COST(kStartWgmma, 0.548)
SPLITK_COST(kStartStaged, 0.563)
SPLITK_COST(kStartGemv, 0.405)
SPLITK_COST(kRoundTrip, 0.619)
SPLITK_COST(kGemvRoundTrip, 1.65)
SPLITK_COST(kPerBlock, 0.00123)
SPLITK_COST(kSharedMultiprocessor, 0.00124)
SPLITK_COST(kCluster, 0.000524)
SPLITK_COST(kPair, 0.832)
SPLITK_COST(kPerRank, 0.000501)
SPLITK_COST(kPerSource, 0.014)
SPLITK_COST(kCollect, 0.539)
SPLITK_COST(kMirror, 0.224)
SPLITK_COST(kInboxOverlap, 0.614)
SPLITK_COST(kReduce, 0.679)
SPLITK_COST(kReduceRound, 0.101)

// Microseconds per megabyte, of the chip or of one multiprocessor.
SPLITK_COST(kMemory, 0.307)
SPLITK_COST(kL2, 0.0614)
SPLITK_COST(kL2Share, 0.0346)
SPLITK_COST(kPort, 2.19)
SPLITK_COST(kRemote, 30.9)
SPLITK_COST(kOutputDown, 17.3)
SPLITK_COST(kOutputAcross, 66.4)
SPLITK_COST(kDump, 17.6)
SPLITK_COST(kWorkspace, 0.397)
SPLITK_COST(kLocalTotal, 41.9)

// Shares of the time in memory.
SPLITK_COST(kShortLines, 0.044)
SPLITK_COST(kOverhang, 0.0209)
SPLITK_COST(kRereads, 0.0354)
SPLITK_COST(kCrowding, 0.0337)
SPLITK_COST(kClustered, 0.000268)

// The share that copies to ill-placed lines add to the time in L2.
SPLITK_COST(kIncongruent, 1.23)

// Cycles.
SPLITK_COST(kBoxLine, 1.96)
SPLITK_COST(kPaddedLine, 1.95)
SPLITK_COST(kBulkLine, 14.3)
SPLITK_COST(kChunkPass, 2.07)
SPLITK_COST(kChunkLine, 31)
SPLITK_COST(kLoadStage, 2.43)
SPLITK_COST(kWgmmaColumn, 0.317)
SPLITK_COST(kWgmmaStep, 0.114)
SPLITK_COST(kWgmmaLatency, 22.4)
SPLITK_COST(kWidenWgmma, 34.8)
SPLITK_COST(kWidenLatency, 8.2)
SPLITK_COST(kRewriteLine, 0.736)
SPLITK_COST(kRewriteStep, 8.38)
SPLITK_COST(kRewriteLatency, 163)
SPLITK_COST(kSplitLatency, 76)
SPLITK_COST(kSplitColumn, 0.565)
SPLITK_COST(kMmaHalf, 1.04)
SPLITK_COST(kMmaTf32, 7.87)
SPLITK_COST(kMmaTf32x3, 52.7)
SPLITK_COST(kMmaDouble, 43.3)
SPLITK_COST(kWiden, 12.9)
SPLITK_COST(kRound, 2.09)
SPLITK_COST(kSplit, 2.28)
SPLITK_COST(kLoadIssue, 0.953)
SPLITK_COST(kSharedLoad, 0.391)
SPLITK_COST(kStepIssue, 0.124)
SPLITK_COST(kStepLatency, 58.4)
SPLITK_COST(kBranches, 109)
SPLITK_COST(kStageLatency, 200)
SPLITK_COST(kFmaPacked, 44.5)
SPLITK_COST(kFmaScalar, 83.8)
SPLITK_COST(kFmaDouble, 59.2)
SPLITK_COST(kFmaStage, 344)
SPLITK_COST(kGemvLoad, 17)

// The share of one stage's work that nothing overlaps, at the start or at the end.
SPLITK_COST(kFirstLoad, 2.89)
SPLITK_COST(kLastMath, 0.899)

// The share of one lap of the ring that is lost.
SPLITK_COST(kLapMemory, 0.000623)
SPLITK_COST(kLapWgmma, 0.412)
SPLITK_COST(kLapStaged, 0.294)

// The share of a symmetric f64 tile that the busiest scheduler computes.
SPLITK_COST(kTriangle, 0.801)

// The power of the norm that blends the times of the chip's parts.
SPLITK_COST(kBlend, 2.62)
SPLITK_COST(kBlendWgmma, 2.83)
