#include "server/health.h"

#include <chrono>
#include <cstdint>

#include "proto/address.h"

namespace quire {
namespace {

// Each takes a little memory, and needs no token.
constexpr size_t kMaxWatchers = 10'000;
constexpr std::chrono::milliseconds kWatchInterval(50);

// An operation's address is its tag in the queue.
enum class Operation : uint8_t { kPending, kSucceeded, kFailed };

void* Begin(Operation& operation) {
  operation = Operation::kPending;
  return &operation;
}

}  // namespace

struct Health::Watcher {
  bool Over() const { return ending != Operation::kPending && last != Operation::kPending; }

  grpc::ServerContext context;
  grpc::ServerAsyncWriter<Response> stream{&context};
  Request request;
  Response told;
  bool finished = false;
  Operation arrival = Operation::kPending;
  Operation last = Operation::kSucceeded;  // A write, or the finish.
  Operation ending = Operation::kPending;
};

Health::Health(const quire::Service& service) : service_(service) {}

Health::~Health() { Stop(); }

void Health::Register(grpc::ServerBuilder& builder) {
  builder.RegisterService(this);
  queue_ = builder.AddCompletionQueue(/*is_frequently_polled=*/false);
}

void Health::Start() {
  AwaitWatcher();
  thread_ = std::thread([this] { ServeWatchers(); });
}

void Health::Stop() {
  if (!thread_.joinable()) return;
  stopping_ = true;
  thread_.join();
  queue_->Shutdown();
  void* tag = nullptr;
  for (bool ok = false; queue_->Next(&tag, &ok);) {
  }
  watchers_.clear();
}

Health::Response::ServingStatus Health::StatusOf(const Request& request) const {
  if (!request.service().empty() && request.service() != kServiceName)
    return Response::SERVICE_UNKNOWN;
  return service_.Serving() ? Response::SERVING : Response::NOT_SERVING;
}

grpc::Status Health::Check(grpc::ServerContext* /*context*/, const Request* request,
                           Response* response) {
  response->set_status(StatusOf(*request));
  if (response->status() != Response::SERVICE_UNKNOWN) return grpc::Status::OK;
  return {grpc::StatusCode::NOT_FOUND, "service must be empty or quire.v1.AttentionService"};
}

void Health::ServeWatchers() {
  for (; !stopping_; std::this_thread::sleep_for(kWatchInterval)) {
    void* tag = nullptr;
    bool ok = false;
    while (queue_->AsyncNext(&tag, &ok, gpr_time_0(GPR_CLOCK_MONOTONIC)) ==
           grpc::CompletionQueue::GOT_EVENT) {
      *static_cast<Operation*>(tag) = ok ? Operation::kSucceeded : Operation::kFailed;
      if (watchers_.back().arrival == Operation::kSucceeded) AwaitWatcher();
    }
    watchers_.remove_if([](const Watcher& watcher) { return watcher.Over(); });
    for (Watcher& watcher : watchers_) Inform(watcher);
  }
}

void Health::AwaitWatcher() {
  if (watchers_.size() > kMaxWatchers) {
    Watcher& newest = watchers_.back();
    newest.finished = true;
    newest.stream.Finish({grpc::StatusCode::RESOURCE_EXHAUSTED, "too many are watching; use Check"},
                         Begin(newest.last));
  }
  Watcher& next = watchers_.emplace_back();
  next.context.AsyncNotifyWhenDone(&next.ending);
  RequestWatch(&next.context, &next.request, &next.stream, queue_.get(), queue_.get(),
               &next.arrival);
}

void Health::Inform(Watcher& watcher) const {
  if (watcher.arrival != Operation::kSucceeded || watcher.last != Operation::kSucceeded ||
      watcher.finished)
    return;
  const Response::ServingStatus status = StatusOf(watcher.request);
  if (status == watcher.told.status()) return;
  watcher.told.set_status(status);
  watcher.finished = status == Response::NOT_SERVING;  // A server never serves again.
  if (watcher.finished) {
    watcher.stream.WriteAndFinish(watcher.told, {}, grpc::Status::OK, Begin(watcher.last));
  } else {
    watcher.stream.Write(watcher.told, Begin(watcher.last));
  }
}

}  // namespace quire
