#include <fstream>
#include <getopt.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include "bench/gpu/check.h"

static const char usage[] =
    "usage: gpu-check [--report X.json] [--sanitizer PATH] [--quick] [--match REGEX] "
    "[PART]...\n\n"
    "The parts are products, sampling, attention, models, families, features, mixtures,\n"
    "sequences, watching, hosting, calibration, benchmark, calibration-time and sanitizer.\n"
    "The default is all.\n"
    "--quick takes small sizes. --sanitizer names compute-sanitizer.\n"
    "--match keeps the benchmarks whose title it finds, as in '8B int[48]'.\n"
    "Exit codes: 0 passed; 1 a check failed; 2 wrong usage; 3 no GPU, or a device error.\n";

void session::require(bool ok) const {
    if (!ok)
        throw error;
}

void session::require_cuda(cudaError_t status) {
    require(rq::succeeded(status, "measure", &error));
}

void session::record(const std::string &name, double measured, double tolerance) {
    const bool ok = measured <= tolerance;
    cJSON *check = rq_json_add_object(&json, checks, nullptr);
    rq_json_add_string(&json, check, "name", name.c_str());
    rq_json_add_number(&json, check, "error", measured);
    rq_json_add_number(&json, check, "tolerance", tolerance);
    rq_json_add_bool(&json, check, "ok", ok);
    printf("%-6s %-40s %.3g (limit %g)\n", ok ? "ok" : "FAILED", name.c_str(), measured, tolerance);
    failures += !ok;
    save();
}

void session::save() {
    if (!report_path)
        return;
    const std::unique_ptr<char, void (*)(void *)> text(cJSON_Print(json.root), cJSON_free);
    require((text && !json.failed) || rq_fail_memory(&error));
    const std::string draft = report_path + std::string(".partial");
    require(((std::ofstream(draft) << text.get() << std::endl) &&
             rename(draft.c_str(), report_path) == 0) ||
            rq_fail_errno(&error, report_path, "write"));
}

/* Returns the peak bandwidth, in bytes a second. */
static double describe_card(session &run) {
    cudaDeviceProp card;
    int driver, kilohertz, bus_bits;
    run.require_cuda(cudaGetDeviceProperties(&card, 0));
    run.require_cuda(cudaDriverGetVersion(&driver));
    run.require_cuda(cudaDeviceGetAttribute(&kilohertz, cudaDevAttrMemoryClockRate, 0));
    run.require_cuda(cudaDeviceGetAttribute(&bus_bits, cudaDevAttrGlobalMemoryBusWidth, 0));
    const double peak = 2e3 * kilohertz * bus_bits / 8; /* two transfers a clock */
    cJSON *entry = rq_json_add_object(&run.json, run.json.root, "card");
    rq_json_add_string(&run.json, entry, "name", card.name);
    rq_json_add_uint(&run.json, entry, "capability", 10 * card.major + card.minor);
    rq_json_add_uint(&run.json, entry, "processors", card.multiProcessorCount);
    rq_json_add_uint(&run.json, entry, "memory_bytes", card.totalGlobalMem);
    rq_json_add_uint(&run.json, entry, "driver", driver);
    rq_json_add_number(&run.json, entry, "peak_gb_s", peak / 1e9);
    printf("%s, sm_%d%d, %.0f GB/s at peak\n", card.name, card.major, card.minor, peak / 1e9);
    return peak;
}

/* Runs the quick checks again under each tool, on our kernels alone. */
static void sanitize(session &run, const char *sanitizer, const char *self) {
    constexpr int timed_out = 124;
    cJSON *results = rq_json_add_object(&run.json, run.json.root, "sanitizer");
    for (const char *tool : {"memcheck", "racecheck", "synccheck"}) {
        const char *result = "skipped: compute-sanitizer is not installed";
        if (sanitizer) {
            const char *const command[] = {
                "timeout",       "100",        sanitizer,          "--tool",    tool,
                "--kernel-name", "kns=_ZN2rq", "--error-exitcode", "1",         self,
                "--quick",       "products",   "sampling",         "attention", "models",
                "families",      "features",   "mixtures",         "sequences", "watching",
                "calibration",   nullptr};
            pid_t child;
            int status;
            errno = posix_spawnp(&child, command[0], nullptr, nullptr,
                                 const_cast<char *const *>(command), environ);
            run.require((!errno && waitpid(child, &status, 0) == child) ||
                        rq_fail_errno(&run.error, command[0], "run"));
            result = !status ? "passed" : WEXITSTATUS(status) == timed_out ? "timed out" : "failed";
            run.failures += status != 0;
        }
        rq_json_add_string(&run.json, results, tool, result);
        printf("%s: %s\n", tool, result);
        run.save();
    }
}

static void run_parts(session &run, const std::vector<std::string> &parts, const char *sanitizer,
                      const char *self) {
    run.backend = rq::find_backend(&rq_this_library, &run.error);
    run.require(run.backend || rq_fail_in(&run.error, "there is no GPU to check"));
    rq_json_add_string(&run.json, run.json.root, "device", run.backend->name);
    const double peak = describe_card(run);
    run.checks = rq_json_add_array(&run.json, run.json.root, "checks");
    for (const std::string &part : parts)
        if (part == "products")
            check_products(run);
        else if (part == "sampling")
            check_sampling(run);
        else if (part == "attention")
            check_attention(run);
        else if (part == "models")
            check_models(run);
        else if (part == "mixtures")
            check_mixtures(run);
        else if (part == "families")
            check_families(run);
        else if (part == "features")
            check_features(run);
        else if (part == "sequences")
            check_sequences(run);
        else if (part == "watching")
            check_watching(run);
        else if (part == "hosting")
            check_hosting(run);
        else if (part == "calibration")
            check_calibration(run);
        else if (part == "calibration-time")
            time_calibration(run);
        else if (part == "sanitizer")
            sanitize(run, sanitizer, self);
        else if (part == "benchmark")
            benchmark(run, peak);
        else
            run.require(rq_fail_usage(&run.error, "unknown part '%s'", part.c_str()));
}

static rq_status complain(session &run) {
    fprintf(stderr, "gpu-check: %s\n", run.error.message);
    rq_json_add_string(&run.json, run.json.root, "error", run.error.message);
    return run.error.status;
}

int main(int argc, char **argv) {
    static const option options[] = {{"report", required_argument, nullptr, 'r'},
                                     {"sanitizer", required_argument, nullptr, 's'},
                                     {"match", required_argument, nullptr, 'm'},
                                     {"quick", no_argument, nullptr, 'q'},
                                     {}};
    session run = {};
    const char *sanitizer = nullptr;
    for (int letter; (letter = getopt_long(argc, argv, "", options, nullptr)) != -1;)
        if (letter == 'r')
            run.report_path = optarg;
        else if (letter == 's')
            sanitizer = optarg;
        else if (letter == 'm')
            run.wanted = optarg;
        else if (letter == 'q')
            run.quick = true;
        else
            return fputs(usage, stderr), RQ_BAD_USAGE;
    std::vector<std::string> parts(argv + optind, argv + argc);
    if (parts.empty())
        parts = {"products",    "sampling",  "attention",        "models",   "families",
                 "features",    "mixtures",  "sequences",        "watching", "hosting",
                 "calibration", "benchmark", "calibration-time", "sanitizer"};

    setvbuf(stdout, nullptr, _IOLBF, 0);
    run.json = rq_json_begin();
    rq_status status;
    try {
        run_parts(run, parts, sanitizer, argv[0]);
        status = run.failures ? RQ_CHECK_FAILED : RQ_OK;
        printf("gpu-check: %d checks failed\n", run.failures);
    } catch (const rq_error &) {
        status = complain(run);
    }
    try {
        rq_json_add_bool(&run.json, run.json.root, "ok", status == RQ_OK);
        run.save();
    } catch (const rq_error &) {
        status = complain(run);
    }
    cJSON_Delete(run.json.root);
    return status;
}
