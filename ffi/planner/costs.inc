// The cost model's coefficients, fitted on an H100. `python -m bench.fit` rewrites the values.

// Microseconds.
SPLITK_COST(kLaunch, 1.79)
SPLITK_COST(kStartWgmma, 0.187)
SPLITK_COST(kStartStaged, 0.254)
SPLITK_COST(kStartGemv, 0.439)
SPLITK_COST(kRoundTrip, 0.502)
SPLITK_COST(kGemvRoundTrip, 1.13)
SPLITK_COST(kPerBlock, 0.00226)
SPLITK_COST(kSharedMultiprocessor, 0.00129)
SPLITK_COST(kCluster, 0.000881)
SPLITK_COST(kPair, 0.0116)
SPLITK_COST(kPerRank, 0.00237)
SPLITK_COST(kPerSource, 0.0132)
SPLITK_COST(kCollect, 0.403)
SPLITK_COST(kMirror, 0.233)
SPLITK_COST(kInboxOverlap, 0.549)
SPLITK_COST(kReduce, 0.597)
SPLITK_COST(kReduceRound, 0.0749)

// Microseconds per megabyte, of the chip or of one multiprocessor.
SPLITK_COST(kMemory, 0.258)
SPLITK_COST(kL2, 0.0768)
SPLITK_COST(kL2Share, 0.101)
SPLITK_COST(kPort, 2.06)
SPLITK_COST(kRemote, 31.4)
SPLITK_COST(kOutputDown, 32.6)
SPLITK_COST(kOutputAcross, 105)
SPLITK_COST(kDump, 19.2)
SPLITK_COST(kWorkspace, 0.447)
SPLITK_COST(kLocalTotal, 49.8)

// Shares of the time in memory.
SPLITK_COST(kShortLines, 0.0839)
SPLITK_COST(kOverhang, 0.00142)
SPLITK_COST(kRereads, 0.0641)
SPLITK_COST(kCrowding, 0.0808)
SPLITK_COST(kClustered, 0.000412)

// The share that copies to ill-placed lines add to the time in L2.
SPLITK_COST(kIncongruent, 0.745)

// Cycles.
SPLITK_COST(kBoxLine, 2)
SPLITK_COST(kPaddedLine, 2.06)
SPLITK_COST(kBulkLine, 15)
SPLITK_COST(kChunkPass, 7.88)
SPLITK_COST(kChunkLine, 21.7)
SPLITK_COST(kLoadStage, 0.548)
SPLITK_COST(kWgmmaColumn, 0.108)
SPLITK_COST(kWgmmaStep, 0.113)
SPLITK_COST(kWgmmaLatency, 3.46)
SPLITK_COST(kWidenWgmma, 23.7)
SPLITK_COST(kWidenLatency, 13.7)
SPLITK_COST(kMmaHalf, 1.22)
SPLITK_COST(kMmaTf32, 6.77)
SPLITK_COST(kMmaTf32x3, 54.3)
SPLITK_COST(kMmaDouble, 43.1)
SPLITK_COST(kWiden, 12.4)
SPLITK_COST(kRound, 2.01)
SPLITK_COST(kSplit, 1.91)
SPLITK_COST(kLoadIssue, 0.539)
SPLITK_COST(kSharedLoad, 0.393)
SPLITK_COST(kStepIssue, 0.239)
SPLITK_COST(kStepLatency, 48.7)
SPLITK_COST(kBranches, 102)
SPLITK_COST(kStageLatency, 254)
SPLITK_COST(kFmaPacked, 49)
SPLITK_COST(kFmaScalar, 76.2)
SPLITK_COST(kFmaDouble, 58.3)
SPLITK_COST(kFmaStage, 381)
SPLITK_COST(kGemvLoad, 21.8)

// The share of one stage's work that nothing overlaps, at the start or at the end.
SPLITK_COST(kFirstLoad, 3.42)
SPLITK_COST(kLastMath, 1.16)

// The share of one lap of the ring that is lost.
SPLITK_COST(kLapMemory, 0.00143)
SPLITK_COST(kLapWgmma, 3.08)
SPLITK_COST(kLapStaged, 0.278)

// The share of a symmetric f64 tile that the busiest scheduler computes.
SPLITK_COST(kTriangle, 0.879)

// The power of the norm that blends the times of the chip's parts.
SPLITK_COST(kBlend, 2.42)
SPLITK_COST(kBlendWgmma, 2.02)
