// The cost model's coefficients, fitted on an H100. `python -m bench.fit` rewrites the values.

// Microseconds.
SPLITK_COST(kLaunch, 1.74)
SPLITK_COST(kStartWgmma, 0.115)
SPLITK_COST(kStartStaged, 0.282)
SPLITK_COST(kStartGemv, 0.422)
SPLITK_COST(kRoundTrip, 0.567)
SPLITK_COST(kGemvRoundTrip, 1.22)
SPLITK_COST(kPerBlock, 0.00195)
SPLITK_COST(kSharedMultiprocessor, 0.00136)
SPLITK_COST(kCluster, 0.000929)
SPLITK_COST(kPair, 0.0121)
SPLITK_COST(kPerRank, 0.00362)
SPLITK_COST(kPerSource, 0.014)
SPLITK_COST(kCollect, 0.427)
SPLITK_COST(kMirror, 0.24)
SPLITK_COST(kInboxOverlap, 0.531)
SPLITK_COST(kReduce, 0.602)
SPLITK_COST(kReduceRound, 0.0851)

// Microseconds per megabyte, of the chip or of one multiprocessor.
SPLITK_COST(kMemory, 0.263)
SPLITK_COST(kL2, 0.0926)
SPLITK_COST(kL2Share, 0.0916)
SPLITK_COST(kPort, 2)
SPLITK_COST(kRemote, 31.1)
SPLITK_COST(kOutputDown, 27.9)
SPLITK_COST(kOutputAcross, 102)
SPLITK_COST(kDump, 19.4)
SPLITK_COST(kWorkspace, 0.45)
SPLITK_COST(kLocalTotal, 54.6)

// Shares of the time in memory.
SPLITK_COST(kShortLines, 0.119)
SPLITK_COST(kOverhang, 0.00151)
SPLITK_COST(kRereads, 0.145)
SPLITK_COST(kCrowding, 0.0498)
SPLITK_COST(kClustered, 0.00041)

// The share that copies to ill-placed lines add to the time in L2.
SPLITK_COST(kIncongruent, 0.815)

// Cycles.
SPLITK_COST(kBoxLine, 2.12)
SPLITK_COST(kPaddedLine, 2.08)
SPLITK_COST(kBulkLine, 15.2)
SPLITK_COST(kChunkPass, 9.71)
SPLITK_COST(kChunkLine, 16.4)
SPLITK_COST(kLoadStage, 0.621)
SPLITK_COST(kWgmmaColumn, 0.0723)
SPLITK_COST(kWgmmaStep, 0.117)
SPLITK_COST(kWgmmaLatency, 2.03)
SPLITK_COST(kWidenWgmma, 15)
SPLITK_COST(kWidenLatency, 20)
SPLITK_COST(kMmaHalf, 1.6)
SPLITK_COST(kMmaTf32, 6.57)
SPLITK_COST(kMmaTf32x3, 54)
SPLITK_COST(kMmaDouble, 41.7)
SPLITK_COST(kWiden, 11.3)
SPLITK_COST(kRound, 2.9)
SPLITK_COST(kSplit, 2.42)
SPLITK_COST(kLoadIssue, 0.583)
SPLITK_COST(kSharedLoad, 0.376)
SPLITK_COST(kStepIssue, 0.262)
SPLITK_COST(kStepLatency, 49.5)
SPLITK_COST(kBranches, 117)
SPLITK_COST(kStageLatency, 262)
SPLITK_COST(kFmaPacked, 50.1)
SPLITK_COST(kFmaScalar, 78.4)
SPLITK_COST(kFmaDouble, 56.9)
SPLITK_COST(kFmaStage, 385)
SPLITK_COST(kGemvLoad, 15.7)

// The share of one stage's work that nothing overlaps, at the start or at the end.
SPLITK_COST(kFirstLoad, 3.55)
SPLITK_COST(kLastMath, 1.05)

// The share of one lap of the ring that is lost.
SPLITK_COST(kLapMemory, 0.00157)
SPLITK_COST(kLapWgmma, 5.4)
SPLITK_COST(kLapStaged, 0.288)

// The share of a symmetric f64 tile that the busiest scheduler computes.
SPLITK_COST(kTriangle, 0.954)

// The power of the norm that blends the times of the chip's parts.
SPLITK_COST(kBlend, 2.51)
SPLITK_COST(kBlendWgmma, 2.03)
