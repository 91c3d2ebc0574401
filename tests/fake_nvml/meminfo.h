#include <stdint.h>

/* Gives the host's memory, which is GPU 0's. Returns 0 unless that card is unified. */
int unified_memory(uint64_t *total_bytes, uint64_t *available_bytes);
