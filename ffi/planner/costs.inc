// The cost model's coefficients, fitted on an H100. `python -m bench.fit` rewrites the values.

// Microseconds.
SPLITK_COST(kLaunch, 1.73)
SPLITK_COST(kStartWgmma, 0.452)
SPLITK_COST(kStartStaged, 0.515)
SPLITK_COST(kStartGemv, 0.421)
SPLITK_COST(kRoundTrip, 0.644)
SPLITK_COST(kGemvRoundTrip, 1.82)
SPLITK_COST(kPerBlock, 0.00107)
SPLITK_COST(kSharedMultiprocessor, 0.00135)
SPLITK_COST(kCluster, 0.000697)
SPLITK_COST(kPair, 0.988)
SPLITK_COST(kPerRank, 0.000937)
SPLITK_COST(kPerSource, 0.0142)
SPLITK_COST(kCollect, 0.523)
SPLITK_COST(kMirror, 0.216)
SPLITK_COST(kInboxOverlap, 0.661)
SPLITK_COST(kReduce, 0.659)
SPLITK_COST(kReduceRound, 0.106)

// Microseconds per megabyte, of the chip or of one multiprocessor.
SPLITK_COST(kMemory, 0.301)
SPLITK_COST(kL2, 0.0605)
SPLITK_COST(kL2Share, 0.0472)
SPLITK_COST(kPort, 3.1)
SPLITK_COST(kRemote, 30.3)
SPLITK_COST(kOutputDown, 16.8)
SPLITK_COST(kOutputAcross, 62.7)
SPLITK_COST(kDump, 14.6)
SPLITK_COST(kWorkspace, 0.461)
SPLITK_COST(kLocalTotal, 48.6)

// Shares of the time in memory.
SPLITK_COST(kShortLines, 0.0448)
SPLITK_COST(kOverhang, 0.00224)
SPLITK_COST(kRereads, 0.0278)
SPLITK_COST(kCrowding, 0.0413)
SPLITK_COST(kClustered, 0.000321)

// The share that copies to ill-placed lines add to the time in L2.
SPLITK_COST(kIncongruent, 1.22)

// Cycles.
SPLITK_COST(kBoxLine, 1.92)
SPLITK_COST(kPaddedLine, 1.81)
SPLITK_COST(kBulkLine, 14.1)
SPLITK_COST(kChunkPass, 2.06)
SPLITK_COST(kChunkLine, 29.6)
SPLITK_COST(kLoadStage, 3.35)
SPLITK_COST(kWgmmaColumn, 0.244)
SPLITK_COST(kWgmmaStep, 0.113)
SPLITK_COST(kWgmmaLatency, 11.3)
SPLITK_COST(kWidenWgmma, 31.9)
SPLITK_COST(kWidenLatency, 9.9)
SPLITK_COST(kRewriteLine, 0.7)
SPLITK_COST(kRewriteStep, 30)
SPLITK_COST(kRewriteLatency, 200)
SPLITK_COST(kSplitLatency, 150)
SPLITK_COST(kSplitColumn, 3)
SPLITK_COST(kMmaHalf, 1.33)
SPLITK_COST(kMmaTf32, 6.97)
SPLITK_COST(kMmaTf32x3, 55.6)
SPLITK_COST(kMmaDouble, 44.3)
SPLITK_COST(kWiden, 12.9)
SPLITK_COST(kRound, 5.59)
SPLITK_COST(kSplit, 1.64)
SPLITK_COST(kLoadIssue, 0.656)
SPLITK_COST(kSharedLoad, 0.397)
SPLITK_COST(kStepIssue, 0.173)
SPLITK_COST(kStepLatency, 60.4)
SPLITK_COST(kBranches, 107)
SPLITK_COST(kStageLatency, 204)
SPLITK_COST(kFmaPacked, 47.9)
SPLITK_COST(kFmaScalar, 84.9)
SPLITK_COST(kFmaDouble, 55.2)
SPLITK_COST(kFmaStage, 340)
SPLITK_COST(kGemvLoad, 18.9)

// The share of one stage's work that nothing overlaps, at the start or at the end.
SPLITK_COST(kFirstLoad, 3.27)
SPLITK_COST(kLastMath, 0.864)

// The share of one lap of the ring that is lost.
SPLITK_COST(kLapMemory, 0.00101)
SPLITK_COST(kLapWgmma, 0.933)
SPLITK_COST(kLapStaged, 0.276)

// The share of a symmetric f64 tile that the busiest scheduler computes.
SPLITK_COST(kTriangle, 0.86)

// The power of the norm that blends the times of the chip's parts.
SPLITK_COST(kBlend, 2.64)
SPLITK_COST(kBlendWgmma, 2.55)
