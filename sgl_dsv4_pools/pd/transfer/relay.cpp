// One chunk's packs and writes, driven to their end in a single call that needs no GIL.
//
// It knows only what goes well. At the first failure it returns, and Python takes over.
// Python looks up every foreign function, so this builds without any header but the standard ones.
// `relay.py` mirrors the structures, which hold nothing but 64-bit words.

#include <sched.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstring>
#include <string>
#include <thread>
#include <vector>

using Word = int64_t;
enum Outcome : Word { DONE, PENDING, FAILED };
enum Stage : Word { WAITING, PACKING, PACKED, POSTED, ENDED };

struct Step {
  Word stage, code;               // `code` says why it broke
  Word after;                     // the step whose slot this one's pack reuses, or -1
  Word copier, first_row, rows;   // its pack; no rows, no pack
  Word out, event;                // where to, and which of the copier's events follows
  Word writes, num_writes, batch; // rows of source, target and length; the backend's name for them
  Word lists[2];                  // the same writes as NIXL takes them
};

struct Actor {
  Outcome (*start)(void *, Step *);
  Outcome (*poll)(void *, Step *);
  void *context;
};

struct Job {
  Actor pack, wire;
  Step *steps;
  Word count;
  Word one_at_a_time; // on the wire
  Word may_nap;       // else the wire moves only while it is polled
};

static Outcome broke(Step *step, Word code) {
  step->code = code;
  return FAILED;
}

// The loop.

static bool may_pack(const Job *job, const Step *step) {
  return step->after < 0 || job->steps[step->after].stage == ENDED;
}

static bool may_post(const Job *job, const Step *step) {
  return step == job->steps || step[-1].stage >= (job->one_at_a_time ? ENDED : POSTED);
}

static Outcome advance(const Job *job, Step *step) try {
  const Actor &pack = job->pack, &wire = job->wire;
  switch (step->stage) {
  case WAITING:
    return !step->rows ? DONE : may_pack(job, step) ? pack.start(pack.context, step) : PENDING;
  case PACKING:
    return step->rows ? pack.poll(pack.context, step) : DONE;
  case PACKED:
    if (!step->num_writes) return DONE;
    return may_post(job, step) ? wire.start(wire.context, step) : PENDING;
  default:
    return step->num_writes ? wire.poll(wire.context, step) : DONE;
  }
} catch (...) {
  return broke(step, -1);
}

// Returns the index of the step that failed, `count` once all have ended, or -1 after `seconds`.
extern "C" Word run(const Job *job, double seconds) {
  using Clock = std::chrono::steady_clock;
  using namespace std::chrono_literals;
  const auto began = Clock::now();
  auto moved_at = began;
  for (Word first = 0;;) {
    while (first < job->count && job->steps[first].stage == ENDED) ++first;
    if (first == job->count) return first;
    bool moved = false;
    for (Word at = first; at < job->count; ++at) {
      Step *step = job->steps + at;
      if (step->stage == ENDED) continue;
      const Outcome outcome = advance(job, step);
      if (outcome == FAILED) return at;
      step->stage += outcome == DONE;
      moved |= outcome == DONE;
      if (step->stage == WAITING) break;
    }
    const auto now = Clock::now();
    if (moved) moved_at = now;
    else if (std::chrono::duration<double>(now - began).count() >= seconds) return -1;
    else if (!job->may_nap || now - moved_at < 2ms) sched_yield();
    else std::this_thread::sleep_for(std::min<Clock::duration>((now - moved_at) / 16, 1ms));
  }
}

extern "C" Outcome at_once(void *, Step *) { return DONE; }

// Laying out writes. Python calls this with the GIL, which numpy would give up.

struct Stream { // as in `kernels/gather.py`
  const Word *sources, *targets, *page_bytes, *source_pages, *target_pages;
  Word count;
};

// The fewest writes that send these rows, from `out` if they were packed. Returns how many.
extern "C" Word lay_out(const Stream *stream, Word row, Word stop, Word out, Word (*writes)[3]) {
  Word made = 0;
  while (row < stop) {
    const Word entry = row / stream->count, size = stream->page_bytes[entry];
    Word *last = nullptr;
    for (Word at = row % stream->count; at < stream->count && row < stop; ++at, ++row) {
      const Word source = out ? out : stream->sources[entry] + stream->source_pages[at] * size;
      const Word target = stream->targets[entry] + stream->target_pages[at] * size;
      if (!last || last[0] + last[2] != source || last[1] + last[2] != target)
        last = writes[made++], last[0] = source, last[1] = target, last[2] = 0;
      last[2] += size;
      if (out) out += size;
    }
  }
  return made;
}

// One side of the writes, as rows of address, length and device.
extern "C" Word one_side(const Word (*writes)[3], Word count, Word side, Word device,
                         Word (*rows)[3]) {
  for (Word at = 0; at < count; ++at)
    rows[at][0] = writes[at][side], rows[at][1] = writes[at][2], rows[at][2] = device;
  return count;
}

// Packing. `kernels/gather.py` describes the rows and the table.

struct Copier {
  Word table, pages, count;
  int (*set_context)(Word);
  int (*launch)(Word, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, Word,
                void **, void **);
  int (*record)(Word, Word);
  int (*query)(Word);
  Word context, kernel, threads, shared_bytes, stream, events[2];
};

extern "C" Outcome host_pack(void *, Step *step) {
  Copier *copier = (Copier *)step->copier;
  const Word *pages = (Word *)copier->pages, count = copier->count;
  char *out = (char *)step->out;
  for (Word row = step->first_row; row < step->first_row + step->rows; ++row) {
    const Word *entry = (Word *)copier->table + row / count * 4, size = entry[1] * 8;
    if (!step->out) out = (char *)entry[3] + pages[count + row % count] * size;
    std::memcpy(out, (char *)entry[0] + pages[row % count] * size, size);
    out += size;
  }
  return DONE;
}

extern "C" Outcome cuda_pack(void *, Step *step) {
  Copier *copier = (Copier *)step->copier;
  Word none = 0; // Triton's kernels end in pointers to scratch, which this one does not use
  void *arguments[] = {&copier->table,   &copier->pages, &step->out, &copier->count,
                       &step->first_row, &none,          &none,      &none};
  int code = copier->set_context(copier->context);
  if (!code)
    code = copier->launch(copier->kernel, step->rows, 1, 1, copier->threads, 1, 1,
                          copier->shared_bytes, copier->stream, arguments, nullptr);
  if (!code) code = copier->record(copier->events[step->event], copier->stream);
  return code ? broke(step, code) : DONE;
}

extern "C" Outcome cuda_packed(void *, Step *step) {
  Copier *copier = (Copier *)step->copier;
  constexpr int NOT_READY = 600;
  const int code = copier->query(copier->events[step->event]);
  return !code ? DONE : code == NOT_READY ? PENDING : broke(step, code);
}

// NIXL. A step that has not ended leaves its request in `batch`.

struct Nixl {
  Word agent;
  int (*create)(Word, const int &, Word, Word, const std::string &, Word &, const void *);
  int (*post)(Word, Word, const void *);
  int (*status)(Word, Word);
  int (*release)(Word, Word);
  const char *peer;
  Word write;
};

extern "C" Outcome nixl_post(Nixl *nixl, Step *step) {
  Word request = 0;
  int code = nixl->create(nixl->agent, nixl->write, step->lists[0], step->lists[1], nixl->peer,
                          request, nullptr);
  if (!code) code = nixl->post(nixl->agent, step->batch = request, nullptr);
  return code < 0 ? broke(step, code) : DONE;
}

extern "C" Outcome nixl_poll(Nixl *nixl, Step *step) {
  if (const int code = nixl->status(nixl->agent, step->batch))
    return code > 0 ? PENDING : broke(step, code);
  nixl->release(nixl->agent, step->batch);
  step->batch = 0;
  return DONE;
}

// Mooncake.

struct Reply { // room for a Status or a TransferStatus, each of which starts with its code
  uint8_t code;
  Word rest[15];
};

struct Mooncake {
  Word engine;
  const char *session;
  Word (*open_segment)(Word, const std::string &);
  Word (*allocate)(Word, Word);
  Reply (*submit)(Word, Word, const std::vector<Word> &);
  Reply (*status)(Word, Word, Reply &);
  Reply (*free)(Word, Word);
  const Word *tail; // what a request holds after its first five words, in this release
  Word tail_words;
};

extern "C" Outcome mooncake_post(Mooncake *mooncake, Step *step) {
  constexpr Word WRITE = 1;
  const Word segment = mooncake->open_segment(mooncake->engine, mooncake->session);
  if (segment < 0) return broke(step, segment);
  std::vector<Word> requests;
  requests.reserve(step->num_writes * (5 + mooncake->tail_words));
  for (Word at = 0; at < step->num_writes; ++at) {
    const Word *write = (Word *)step->writes + at * 3;
    requests.insert(requests.end(), {WRITE, write[0], segment, write[1], write[2]});
    requests.insert(requests.end(), mooncake->tail, mooncake->tail + mooncake->tail_words);
  }
  const Word batch = mooncake->allocate(mooncake->engine, step->num_writes);
  if (batch <= 0) return broke(step, batch);
  if (const Word code = mooncake->submit(mooncake->engine, batch, requests).code) {
    // Mooncake frees no batch of which a part was posted. Python then follows that part.
    if (mooncake->free(mooncake->engine, batch).code) step->batch = batch;
    return broke(step, code);
  }
  step->batch = batch;
  return DONE;
}

extern "C" Outcome mooncake_poll(Mooncake *mooncake, Step *step) {
  constexpr int CANCELED = 3, COMPLETED = 4;
  Reply status{};
  if (const Word code = mooncake->status(mooncake->engine, step->batch, status).code)
    return broke(step, code);
  if (status.code != COMPLETED) return status.code < CANCELED ? PENDING : broke(step, status.code);
  mooncake->free(mooncake->engine, step->batch);
  step->batch = 0;
  return DONE;
}
