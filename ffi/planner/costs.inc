// The cost model's coefficients, fitted on an H100. `python -m bench.fit` rewrites the values.

// Microseconds.
SPLITK_COST(kLaunch, 1.82)
SPLITK_COST(kStartWgmma, 0.224)
SPLITK_COST(kStartStaged, 0.482)
SPLITK_COST(kStartGemv, 0.553)
SPLITK_COST(kRoundTrip, 0.579)
SPLITK_COST(kGemvRoundTrip, 1.14)
SPLITK_COST(kPerBlock, 0.00199)
SPLITK_COST(kSharedMultiprocessor, 0.00187)
SPLITK_COST(kCluster, 0.00141)
SPLITK_COST(kPair, 0.0158)
SPLITK_COST(kPerRank, 0.00367)
SPLITK_COST(kPerSource, 0.0139)
SPLITK_COST(kCollect, 0.311)
SPLITK_COST(kMirror, 0.226)
SPLITK_COST(kInboxOverlap, 0.828)
SPLITK_COST(kReduce, 1.37)
SPLITK_COST(kReduceRound, 0.0403)

// Microseconds per megabyte, of the chip or of one multiprocessor.
SPLITK_COST(kMemory, 0.281)
SPLITK_COST(kL2, 0.123)
SPLITK_COST(kL2Share, 0.0841)
SPLITK_COST(kPort, 1.83)
SPLITK_COST(kRemote, 21.9)
SPLITK_COST(kOutputDown, 27.2)
SPLITK_COST(kOutputAcross, 93.6)
SPLITK_COST(kDump, 16.7)
SPLITK_COST(kWorkspace, 0.246)
SPLITK_COST(kLocalTotal, 65.9)

// Shares of the time in memory.
SPLITK_COST(kShortLines, 0.0598)
SPLITK_COST(kOverhang, 0.00419)
SPLITK_COST(kRereads, 0.13)
SPLITK_COST(kCrowding, 0.0122)
SPLITK_COST(kClustered, 0.00039)

// The share that copies to ill-placed lines add to the time in L2.
SPLITK_COST(kIncongruent, 0.7)

// Cycles.
SPLITK_COST(kBoxLine, 2.38)
SPLITK_COST(kPaddedLine, 2.22)
SPLITK_COST(kBulkLine, 17.9)
SPLITK_COST(kChunkPass, 9.11)
SPLITK_COST(kChunkLine, 21.4)
SPLITK_COST(kLoadStage, 2.1)
SPLITK_COST(kWgmmaColumn, 0.14)
SPLITK_COST(kWgmmaStep, 0.219)
SPLITK_COST(kWgmmaLatency, 2.04)
SPLITK_COST(kMmaHalf, 2.2)
SPLITK_COST(kMmaTf32, 5.53)
SPLITK_COST(kMmaTf32x3, 52.8)
SPLITK_COST(kMmaDouble, 32.4)
SPLITK_COST(kWiden, 15.1)
SPLITK_COST(kRound, 12.6)
SPLITK_COST(kSplit, 11.7)
SPLITK_COST(kLoadIssue, 1.95)
SPLITK_COST(kSharedLoad, 0.376)
SPLITK_COST(kStepIssue, 0.534)
SPLITK_COST(kStepLatency, 40)
SPLITK_COST(kBranches, 100)
SPLITK_COST(kStageLatency, 216)
SPLITK_COST(kFmaPacked, 38.1)
SPLITK_COST(kFmaScalar, 64.1)
SPLITK_COST(kFmaDouble, 60.3)
SPLITK_COST(kFmaStage, 406)
SPLITK_COST(kGemvLoad, 20.3)

// The share of one stage's work that nothing overlaps, at the start or at the end.
SPLITK_COST(kFirstLoad, 3.3)
SPLITK_COST(kLastMath, 1.24)

// The share of one lap of the ring that is lost.
SPLITK_COST(kLapMemory, 0.00497)
SPLITK_COST(kLapWgmma, 3.26)
SPLITK_COST(kLapStaged, 0.275)

// The share of a symmetric f64 tile that the busiest scheduler computes.
SPLITK_COST(kTriangle, 1.3)

// The power of the norm that blends the times of the chip's parts.
SPLITK_COST(kBlend, 2.26)
SPLITK_COST(kBlendWgmma, 2.81)
