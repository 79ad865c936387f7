/* GOING */
#include "quant/grid/offset.h"
