// Hands each request to its handler. One whose answer depends on where work is waits here, while a
// new service does not know that yet.
#pragma once

#include "core/maintenance/node_drains.h"
#include "core/requests/job_handler.h"
#include "core/requests/queue_handler.h"
#include "core/requests/resize_handler.h"

namespace rpg {

class Router {
 public:
  Router(Context& context, const Groups& groups, const Usage& usage, ReadHandler& reads,
         ResizeHandler& resizes, NodeDrains& nodes, QueueHandler& queues, JobHandler& jobs)
      : context_(context),
        groups_(groups),
        usage_(usage),
        reads_(reads),
        resizes_(resizes),
        nodes_(nodes),
        queues_(queues),
        jobs_(jobs) {}

  void On(const Request& request);
  void On(const Abandon& abandon);
  // Hands on the requests that need wait no longer.
  void On(const Tick&);
  int64_t NextWake() const;

 private:
  bool MustWait(const Request& request) const;

  Context& context_;
  const Groups& groups_;
  const Usage& usage_;
  ReadHandler& reads_;
  ResizeHandler& resizes_;
  NodeDrains& nodes_;
  QueueHandler& queues_;
  JobHandler& jobs_;
  std::vector<Request> waiting_;
};

}  // namespace rpg
