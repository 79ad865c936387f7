#include "tools/placement.h"

static const char *place_name(bool on_host) {
    return on_host ? "host" : "device";
}

void cli_placement_to_json(rq_json_builder *json, const rq_model *model) {
    const rq_placement *p = &model->placement;
    cJSON *plan = rq_json_add_object(json, json->root, "placement");
    rq_json_add_uint(json, plan, "vram", p->budget);
    rq_json_add_uint(json, plan, "context", model->context);
    rq_json_add_bool(json, plan, "fits", rq_placement_fits(p));
    rq_json_add_uint(json, plan, "device_bytes", p->device);
    rq_json_add_uint(json, plan, "pinned_bytes", p->pinned);
    rq_json_add_uint(json, plan, "dense_bytes", p->dense);
    rq_json_add_uint(json, plan, "cache_bytes", p->cache);
    rq_json_add_uint(json, plan, "state_bytes", p->state);
    rq_json_add_uint(json, plan, "scratch_bytes", p->scratch + p->landing);
    rq_json_add_uint(json, plan, "embedding_bytes", p->embedding);
    rq_json_add_string(json, plan, "embedding", place_name(p->embedding_on_host));
    cJSON *layers = rq_json_add_array(json, plan, "experts");
    for (size_t i = 0; i < model->architecture.layers; i++) {
        if (!p->layers[i].experts)
            continue;
        cJSON *item = rq_json_add_object(json, layers, NULL);
        rq_json_add_uint(json, item, "layer", i);
        rq_json_add_uint(json, item, "bytes", p->layers[i].experts);
        rq_json_add_string(json, item, "place", place_name(p->layers[i].on_host));
    }
}

rq_label cli_placement_label(const rq_model *model) {
    const rq_placement *p = &model->placement;
    rq_label label;
    snprintf(
        label.text, sizeof label.text,
        "placement: %s %.20s of %.20s on the GPU and %.20s pinned on the host, at a context of %zu",
        rq_placement_fits(p) ? "takes" : "does not fit, since it needs",
        rq_size_label(p->device).text, rq_size_label(p->budget).text, rq_size_label(p->pinned).text,
        model->context);
    return label;
}

void cli_report_loading(cli *tool, const rq_model *model) {
    rq_json_builder *json = &tool->json;
    rq_json_add_uint(json, json->root, "load_bytes", model->loaded_bytes);
    rq_json_add_number(json, json->root, "load_seconds", model->load_seconds);
    if (model->placement.device) {
        cli_placement_to_json(json, model);
        cli_note(tool, "%s", cli_placement_label(model).text);
    } else if (model->vram) {
        rq_warn(&tool->observer, "--vram has no effect on the %s back end", model->backend->name);
    }
    cli_note(tool, "load: %s in %.2f s", rq_size_label(model->loaded_bytes).text,
             model->load_seconds);
}

static void print_row(bool on_host, uint64_t bytes, const char *what) {
    if (bytes)
        cli_line(stdout, "%-10s %9s  %s", place_name(on_host), rq_size_label(bytes).text, what);
}

/* A row for each run of layers that are alike. */
static void print_experts(const rq_placement *p, size_t layers) {
    for (size_t first = 0, end; first < layers; first = end) {
        const uint64_t bytes = p->layers[first].experts;
        const bool on_host = p->layers[first].on_host;
        for (end = first + 1; end < layers; end++)
            if (p->layers[end].experts != bytes || p->layers[end].on_host != on_host)
                break;
        char what[96];
        if (end - first == 1)
            snprintf(what, sizeof what, "experts of layer %zu", first);
        else
            snprintf(what, sizeof what, "experts of layers %zu-%zu, %.20s each", first, end - 1,
                     rq_size_label(bytes).text);
        print_row(on_host, bytes * (end - first), what);
    }
}

static void print_plan(const rq_model *model) {
    const rq_placement *p = &model->placement;
    cli_line(stdout, "%s", cli_placement_label(model).text);
    print_row(false, p->dense, "dense weights");
    print_row(false, p->cache, "attention cache");
    print_row(false, p->state, "recurrent state");
    print_row(false, p->scratch + p->landing, "scratch");
    print_row(p->embedding_on_host, p->embedding, "embedding table");
    print_experts(p, model->architecture.layers);
}

bool cli_show_placement(cli *tool, const rq_checkpoint *checkpoint, uint64_t vram, size_t context,
                        rq_error *error) {
    rq_model *model = rq_model_open_to_load(checkpoint, NULL, context, error);
    const bool ok = model && rq_placement_make(&model->placement, &model->weights,
                                               &model->architecture, model->context, vram, error);
    if (ok && tool->wants_json)
        cli_placement_to_json(&tool->json, model);
    else if (ok)
        print_plan(model);
    rq_model_close(model);
    return ok || rq_fail_in(error, "--vram");
}
