/* GOING */
#include "quant/grid/affine.h"
