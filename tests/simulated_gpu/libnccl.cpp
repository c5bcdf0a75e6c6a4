// Has every symbol that CuPy takes from libnccl.so.2. Each calls the function that nccl.py has put in NAME_target.
#include <cstdint>

using Word = uintptr_t;

struct UniqueId {
    char bytes[128];
};

// No call has more than seven arguments, and the callee ignores those that it does not have.
#define FORWARD(name)                                                    \
    Word (*name##_target)(Word, Word, Word, Word, Word, Word, Word);     \
    Word name(Word a, Word b, Word c, Word d, Word e, Word f, Word g) {  \
        return name##_target(a, b, c, d, e, f, g);                       \
    }

extern "C" {

Word (*ncclCommInitRankConfig_target)(void*, int, const char*, int);

Word ncclCommInitRankConfig(void* communicator, int size, UniqueId id, int rank, void*) {
    return ncclCommInitRankConfig_target(communicator, size, id.bytes, rank);
}

FORWARD(ncclAllGather)
FORWARD(ncclAllReduce)
FORWARD(ncclBcast)
FORWARD(ncclBroadcast)
FORWARD(ncclCommAbort)
FORWARD(ncclCommCount)
FORWARD(ncclCommCuDevice)
FORWARD(ncclCommDestroy)
FORWARD(ncclCommGetAsyncError)
FORWARD(ncclCommInitAll)
FORWARD(ncclCommSplit)
FORWARD(ncclCommUserRank)
FORWARD(ncclGetErrorString)
FORWARD(ncclGetUniqueId)
FORWARD(ncclGetVersion)
FORWARD(ncclGroupEnd)
FORWARD(ncclGroupStart)
FORWARD(ncclRecv)
FORWARD(ncclReduce)
FORWARD(ncclReduceScatter)
FORWARD(ncclSend)
}
