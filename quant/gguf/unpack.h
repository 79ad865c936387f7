/* GOING */
#include "quant/gguf/bits.h"
