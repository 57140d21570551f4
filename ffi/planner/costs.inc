// The cost model's coefficients, fitted on an H100. `python -m bench.fit` rewrites the values.

// Microseconds.
SPLITK_COST(kLaunch, 1.95)
SPLITK_COST(kStartWgmma, 0.121)
SPLITK_COST(kStartStaged, 0.427)
SPLITK_COST(kStartGemv, 0.898)
SPLITK_COST(kRoundTrip, 0.594)
SPLITK_COST(kGemvRoundTrip, 1.2)
SPLITK_COST(kPerBlock, 0.00117)
SPLITK_COST(kSharedMultiprocessor, 0.00751)
SPLITK_COST(kCluster, 0.00454)
SPLITK_COST(kPair, 0.0648)
SPLITK_COST(kPerRank, 0.00617)
SPLITK_COST(kPerSource, 0.0146)
SPLITK_COST(kCollect, 0.27)
SPLITK_COST(kMirror, 0.255)
SPLITK_COST(kInboxOverlap, 0.862)
SPLITK_COST(kReduce, 1.34)
SPLITK_COST(kReduceRound, 0.0577)

// Microseconds per megabyte, of the chip or of one multiprocessor.
SPLITK_COST(kMemory, 0.271)
SPLITK_COST(kL2, 0.128)
SPLITK_COST(kL2Share, 0.125)
SPLITK_COST(kPort, 4.78)
SPLITK_COST(kRemote, 20.9)
SPLITK_COST(kOutputDown, 35.8)
SPLITK_COST(kOutputAcross, 110)
SPLITK_COST(kDump, 13.7)
SPLITK_COST(kWorkspace, 0.248)
SPLITK_COST(kLocalTotal, 66)

// Shares of the time in memory.
SPLITK_COST(kShortLines, 0.0742)
SPLITK_COST(kOverhang, 0.0133)
SPLITK_COST(kRereads, 0.109)
SPLITK_COST(kCrowding, 0.00529)
SPLITK_COST(kClustered, 0.00205)

// Cycles.
SPLITK_COST(kBoxLine, 2.35)
SPLITK_COST(kBulkLine, 16.6)
SPLITK_COST(kChunkPass, 7.62)
SPLITK_COST(kChunkLine, 25.7)
SPLITK_COST(kLoadStage, 27.6)
SPLITK_COST(kWgmmaColumn, 0.252)
SPLITK_COST(kWgmmaStep, 1.39)
SPLITK_COST(kWgmmaLatency, 3.08)
SPLITK_COST(kMmaHalf, 1.82)
SPLITK_COST(kMmaTf32, 5.1)
SPLITK_COST(kMmaTf32x3, 56.9)
SPLITK_COST(kMmaDouble, 46.2)
SPLITK_COST(kWiden, 11.4)
SPLITK_COST(kRound, 13.2)
SPLITK_COST(kSplit, 6.54)
SPLITK_COST(kLoadIssue, 2.29)
SPLITK_COST(kSharedLoad, 0.418)
SPLITK_COST(kStepIssue, 1.45)
SPLITK_COST(kStepLatency, 76.9)
SPLITK_COST(kStageLatency, 182)
SPLITK_COST(kFmaPacked, 35.1)
SPLITK_COST(kFmaScalar, 65.5)
SPLITK_COST(kFmaDouble, 41)
SPLITK_COST(kFmaStage, 475)
SPLITK_COST(kGemvLoad, 13.7)

// The share of one stage's work that nothing overlaps, at the start or at the end.
SPLITK_COST(kFirstLoad, 2.81)
SPLITK_COST(kLastMath, 1.11)

// The share of one lap of the ring that is lost.
SPLITK_COST(kLapMemory, 0.013)
SPLITK_COST(kLapWgmma, 1.83)
SPLITK_COST(kLapStaged, 0.314)

// The power of the norm that blends the times of the chip's parts.
SPLITK_COST(kBlend, 2.37)
SPLITK_COST(kBlendWgmma, 3.45)
