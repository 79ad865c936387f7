/* GOING */
#pragma once

#include "runtime/effort.h"
