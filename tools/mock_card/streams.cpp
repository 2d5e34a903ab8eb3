// Streams, events and graphs.
//
// The default stream does its work at once. Every other stream is as late as a card may be: its
// work stays pending until something waits for it. So a launch on the wrong stream, or memory that
// is reused too soon, gives wrong values. While a stream is captured, its work goes into the graph.
#include <atomic>
#include <chrono>
#include <deque>
#include <list>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "mock.h"

using Clock = std::chrono::steady_clock;

// The runtime's header declares these three, and leaves them to the driver to define.
struct CUgraph_st {
  unsigned long long id;
  std::vector<Work> work;
  bool is_invalid = false;  // the host has waited for it
};

struct CUstream_st {
  std::deque<Work> pending;
  size_t submitted = 0, done = 0;
  int polls = 0;
  cudaGraph_t capture = nullptr;
  std::recursive_mutex running;
};

struct CUevent_st {
  cudaStream_t stream = nullptr;
  size_t position = 0;  // how much of the stream's work comes before it
  unsigned long long capture = 0;
  Clock::time_point time;
};

namespace {

// A host that polls this often is waiting too.
constexpr int kPollsThatWait = 10000;

// Never freed, since torch destroys its graphs and events while the process exits.
auto& streams = *new std::list<CUstream_st>;
std::mutex tables;
std::atomic<unsigned long long> captures{0};

cudaGraph_t capture_of(cudaStream_t stream) { return stream ? stream->capture : nullptr; }

void run_until(cudaStream_t stream, size_t position) {
  if (!stream) return;
  const std::lock_guard in_order(stream->running);
  for (stream->polls = 0; stream->done < position; ++stream->done) {
    std::unique_lock lock(tables);
    const Work work = std::move(stream->pending.front());
    stream->pending.pop_front();
    lock.unlock();
    work();
  }
}

cudaError_t refuse_to_wait_for(cudaGraph_t capture) {
  capture->is_invalid = true;
  return failed(cudaErrorStreamCaptureUnsupported);
}

cudaError_t poll(cudaStream_t stream, size_t position) {
  if (!stream || stream->done >= position) return cudaSuccess;
  if (++stream->polls < kPollsThatWait) return cudaErrorNotReady;
  return run_until(stream, position), cudaSuccess;
}

// The capture that the event was recorded in, if that is still going on.
cudaGraph_t capture_of(cudaEvent_t event) {
  const cudaGraph_t capture = capture_of(event->stream);
  return capture && capture->id == event->capture ? capture : nullptr;
}

}  // namespace

extern "C" {

void mock_submit(cudaStream_t stream, const Work& work) {
  if (!stream) return work();
  const std::lock_guard lock(tables);
  if (stream->capture) return stream->capture->work.push_back(work);
  stream->pending.push_back(work), ++stream->submitted;
}

// For the emulator, which runs our own kernels.
void mock_launch(cudaStream_t stream, const Work& kernel, int cluster) {
  ++mock_launches;
  mock_clustered_launches += cluster > 1;
  if (mock_has_values) mock_submit(stream, kernel);
}

// For Python. `run(number)` does the work, and `forget(number)` follows when it can run no more.
void mock_submit_number(cudaStream_t stream, long number, void (*run)(long), void (*forget)(long)) {
  const std::shared_ptr<void> owner(nullptr, [=](void*) { forget(number); });
  mock_submit(stream, [owner, run, number] { run(number); });
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* most) {
  return *least = 0, *most = -5, cudaSuccess;
}
cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) {
  return *priority = 0, cudaSuccess;
}
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  const std::lock_guard lock(tables);
  return *stream = &streams.emplace_back(), cudaSuccess;
}
cudaError_t cudaStreamQuery(cudaStream_t stream) {
  if (capture_of(stream)) return refuse_to_wait_for(stream->capture);
  return poll(stream, stream ? stream->submitted : 0);
}
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  if (capture_of(stream)) return refuse_to_wait_for(stream->capture);
  return ++mock_waits, run_until(stream, stream ? stream->submitted : 0), cudaSuccess;
}
cudaError_t cudaDeviceSynchronize() {
  for (CUstream_st& stream : streams) {
    if (stream.capture) return refuse_to_wait_for(stream.capture);
    run_until(&stream, stream.submitted);
  }
  return ++mock_waits, cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  return *event = new CUevent_st, cudaSuccess;
}
cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }
cudaError_t cudaEventDestroy(cudaEvent_t event) { return delete event, cudaSuccess; }
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  mock_submit(stream, [] {});  // so that it is pending even where no values are computed
  const cudaGraph_t capture = capture_of(stream);
  *event = {stream, stream ? stream->submitted : 0, capture ? capture->id : 0, Clock::now()};
  return cudaSuccess;
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}
cudaError_t cudaEventQuery(cudaEvent_t event) {
  if (capture_of(event)) return refuse_to_wait_for(capture_of(event));
  return poll(event->stream, event->position);
}
cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  if (capture_of(event)) return refuse_to_wait_for(capture_of(event));
  return ++mock_waits, run_until(event->stream, event->position), cudaSuccess;
}
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t from, cudaEvent_t to) {
  *milliseconds = std::chrono::duration<float, std::milli>(to->time - from->time).count();
  return cudaSuccess;
}

// A stream that waits for a captured event joins the capture. Any other event's work is done now.
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  const cudaGraph_t capture = capture_of(event);
  if (!capture) return run_until(event->stream, event->position), cudaSuccess;
  return stream ? (stream->capture = capture, cudaSuccess) : refuse_to_wait_for(capture);
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  if (!stream) return failed(cudaErrorStreamCaptureUnsupported);
  return stream->capture = new CUgraph_st{++captures}, cudaSuccess;
}
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  *graph = stream->capture;
  for (CUstream_st& each : streams) each.capture = each.capture == *graph ? nullptr : each.capture;
  if (!(*graph)->is_invalid) return cudaSuccess;
  delete std::exchange(*graph, nullptr);
  return failed(cudaErrorStreamCaptureInvalidated);
}
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  *status = capture_of(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t**,
#if CUDART_VERSION >= 13000
                                     const cudaGraphEdgeData**,
#endif
                                     size_t*) {
  if (id && capture_of(stream)) *id = stream->capture->id;
  if (graph) *graph = capture_of(stream);
  return cudaStreamIsCapturing(stream, status);
}

// torch asks only to warn of an empty graph, which every graph would be without values.
cudaError_t cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t*, size_t* count) {
  return *count = 1, cudaSuccess;
}
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* ready, cudaGraph_t graph,
                                          unsigned long long) {
  return *ready = reinterpret_cast<cudaGraphExec_t>(new CUgraph_st(*graph)), cudaSuccess;
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t ready, cudaStream_t stream) {
  for (const Work& work : reinterpret_cast<cudaGraph_t>(ready)->work) mock_submit(stream, work);
  return ++mock_launches, cudaSuccess;
}
cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return delete graph, cudaSuccess; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t ready) {
  return cudaGraphDestroy(reinterpret_cast<cudaGraph_t>(ready));
}
}
