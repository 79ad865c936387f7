/* GOING */
#include "quant/float/fp8.h"
