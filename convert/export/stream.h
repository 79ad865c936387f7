/* Writes a shipment's files, band by band on all threads. */
#pragma once

#include "convert/export/shipment.h"

/* Syncs each file, and adds the errors to the outcomes. */
bool rq_stream_shipment(const rq_shipment *shipment, const char *directory, rq_error *error);
