#include "convert/export/files.h"

#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#include "base/hash.h"
#include "base/parallel.h"
#include "convert/export/codes.h"
#include "convert/export/tiles.h"

bool rq_export_files_locate(rq_export_files *files, const rq_export_plan *plan,
                            const char *directory, rq_error *error) {
    *files = (rq_export_files){
        plan, .paths = rq_arena_alloc(plan->arena, plan->file_count, sizeof(char *), error)};
    for (size_t i = 0; files->paths && i < plan->file_count; i++)
        if (!(files->paths[i] = rq_path_join(plan->arena, directory, plan->files[i].name, error)))
            return false;
    return files->paths;
}

/* A network file system may report a failed write only now. */
static bool close_written(int fd, const char *path, bool ok, rq_error *error) {
    return (close(fd) == 0 || (ok && rq_fail_errno(error, path, "write"))) && ok;
}

static bool create_file(void *context, size_t index, rq_error *error) {
    const rq_export_files *files = context;
    const rq_export_file *file = &files->plan->files[index];
    const char *path = files->paths[index];
    if (file->copy_of)
        return rq_side_copy(file->copy_of, path, files->plan->observer, &(uint64_t){0}, error);
    const int fd = open(path, O_WRONLY | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0666);
    if (fd < 0)
        return rq_fail_errno(error, path, "create");
    const bool ok = ftruncate(fd, (off_t)file->bytes) == 0 || rq_fail_errno(error, path, "write");
    rq_reserve_blocks(fd, file->bytes);
    return close_written(fd, path, ok, error);
}

bool rq_export_files_create(const rq_export_files *files, rq_error *error) {
    return rq_parallel_for(files->plan->file_count, create_file, (void *)files, error);
}

/* Unless a range is locked, NFS may send a whole page, with stale bytes of another machine's share.
 * A file system that has no locks is trusted. */
static void lock_range(int fd, uint64_t offset, size_t size) {
    struct flock range = {F_WRLCK, SEEK_SET, .l_start = (off_t)offset, .l_len = (off_t)size};
    fcntl(fd, F_OFD_SETLK, &range);
}

/* Each write opens its file, so any number of files fit any limit on descriptors. */
static bool write_range(const rq_export_files *files, size_t file, uint64_t offset, size_t size,
                        const void *data, rq_error *error) {
    const char *path = files->paths[file];
    const int fd = open(path, O_WRONLY | O_CLOEXEC);
    if (fd < 0)
        return rq_fail_errno(error, path, "open");
    if (files->are_shared)
        lock_range(fd, offset, size);
    const bool ok = rq_write_at(fd, path, offset, size, data, error);
    rq_start_write_back(fd, offset, size);
    return close_written(fd, path, ok, error);
}

static bool put(const rq_export_files *files, const rq_piece *piece, uint64_t offset, size_t size,
                const void *data, rq_error *error) {
    return write_range(files, piece->file, piece->entry.offset + offset, size, data, error);
}

/* The codes go last, here and below, so that threads seldom meet at the file's lock. */
static bool put_parts(const rq_export_files *files, const rq_item *item, const rq_window *window,
                      const rq_band *band, rq_error *error) {
    for (int part = rq_part_count(band->encoding); part-- > 0;)
        if (!put(files, &item->pieces[part], rq_window_offset(window, band->encoding, part),
                 rq_band_part_bytes(band, part), band->parts[part], error))
            return false;
    return true;
}

/* Rows below the matrix are never written, and so read as zeros. */
static bool put_tiles(const rq_export_files *files, rq_scratch *strip, const rq_item *item,
                      const rq_band *band, rq_error *error) {
    const uint16_t *values = band->parts[0];
    bool ok = rq_scratch_reserve(strip, RQ_TILE_BYTES, error);
    for (size_t done = 0, rows; ok && done < band->rows; done += rows) {
        const size_t top = band->first_row + done;
        rows = rq_min(band->rows - done, RQ_TILE_ROWS - top % RQ_TILE_ROWS);
        for (size_t col = 0; ok && col < band->cols; col += RQ_TILE_COLS) {
            memset(strip->data, 0, rows * RQ_TILE_ROW_BYTES);
            for (size_t i = 0; i < rows; i++)
                memcpy((char *)strip->data + i * RQ_TILE_ROW_BYTES,
                       values + (done + i) * band->cols + col,
                       rq_min(RQ_TILE_COLS, band->cols - col) * sizeof *values);
            ok = put(files, item->pieces, rq_tile_offset(top, col, band->cols),
                     rows * RQ_TILE_ROW_BYTES, strip->data, error);
        }
    }
    return ok;
}

static bool put_packed(const rq_export_files *files, rq_packing_room *room, const rq_item *item,
                       const rq_window *window, const rq_band *band, rq_error *error) {
    rq_share_of_piece shares[RQ_MAX_PIECES];
    if (!rq_pack_band(room, item, window, band, shares, error))
        return false;
    for (int i = item->piece_count; i-- > 0;)
        if (shares[i].size &&
            !put(files, &item->pieces[i], shares[i].offset, shares[i].size, shares[i].data, error))
            return false;
    return true;
}

bool rq_export_put_number(const rq_export_files *files, const rq_piece *piece, float number,
                          rq_error *error) {
    float stored;
    rq_put_scale(&stored, piece->entry.dtype, 0, number);
    return put(files, piece, 0, piece->entry.bytes, &stored, error);
}

bool rq_export_put(const rq_export_files *files, rq_packing_room *room, const rq_item *item,
                   const rq_window *window, const rq_band *band, rq_error *error) {
    if (item->tiled)
        return put_tiles(files, room->pieces, item, band, error);
    return item->pack ? put_packed(files, room, item, window, band, error)
                      : put_parts(files, item, window, band, error);
}

/* Not through an rq_file, which would object to the writes that other processes make meanwhile. */
static bool hash_piece(const char *path, const rq_entry *entry, rq_hasher *hash, rq_scratch *buffer,
                       rq_error *error) {
    enum { STEP = 1 << 18 };
    const int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return rq_fail_errno(error, path, "open");
    bool ok = rq_scratch_reserve(buffer, STEP, error);
    for (uint64_t done = 0; ok && done < entry->bytes; done += STEP) {
        const size_t size = rq_min(entry->bytes - done, STEP);
        if ((ok = rq_read_at(fd, path, entry->offset + done, size, buffer->data, error)))
            rq_hasher_add(hash, buffer->data, size);
    }
    close(fd);
    return ok;
}

bool rq_export_hash(const rq_export_files *files, const rq_item *item, uint64_t xxh3[RQ_MAX_PARTS],
                    rq_error *error) {
    rq_scratch buffer = {0};
    bool ok = true;
    for (int i = 0; ok && i < item->piece_count; i++) {
        const rq_piece *piece = &item->pieces[i];
        rq_hasher hash = {0};
        ok = piece->constant ||
             hash_piece(files->paths[piece->file], &piece->entry, &hash, &buffer, error);
        uint64_t *sum = &xxh3[rq_min(i, RQ_MAX_PARTS - 1)];
        *sum = 3 * *sum + rq_hasher_digest(&hash);
    }
    rq_scratch_free(&buffer);
    return ok;
}

static bool sync_file(void *context, size_t index, rq_error *error) {
    const char *path = ((const rq_export_files *)context)->paths[index];
    const bool ok = rq_sync(path, error);
    if (!ok)
        unlink(path);
    return ok;
}

bool rq_export_files_sync(const rq_export_files *files, rq_error *error) {
    return rq_parallel_for(files->plan->file_count, sync_file, (void *)files, error);
}

static bool write_constants(void *context, size_t index, rq_error *error) {
    const rq_export_files *files = context;
    const rq_item *item = &files->plan->items[index];
    for (const rq_piece *piece = item->pieces; piece < item->pieces + item->piece_count; piece++)
        if (piece->constant && !put(files, piece, 0, piece->entry.bytes, piece->constant, error))
            return false;
    return true;
}

static bool write_head(void *context, size_t index, rq_error *error) {
    const rq_export_files *files = context;
    const rq_export_file *file = &files->plan->files[index];
    return file->copy_of || write_range(files, index, 0, file->head_bytes, file->head, error);
}

bool rq_export_files_finish(const rq_export_files *files, rq_error *error) {
    const rq_export_plan *plan = files->plan;
    return rq_parallel_for(plan->item_count, write_constants, (void *)files, error) &&
           rq_parallel_for(plan->file_count, write_head, (void *)files, error) &&
           rq_export_files_sync(files, error);
}
