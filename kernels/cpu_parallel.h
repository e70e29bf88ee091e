// Runs loops on this rank's threads, compiled once for each instruction set.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

// `flatten` inlines the whole loop body, so that all of it is compiled for the clone's target.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) && __GNUC__ >= 12
#define AD_CLONED __attribute__((flatten, target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#define AD_HAS_AVX512 __builtin_cpu_supports("x86-64-v4")
#elif defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define AD_CLONED __attribute__((flatten, target_clones("avx512f", "fma", "default")))
#define AD_HAS_AVX512 __builtin_cpu_supports("avx512f")
#else
#define AD_CLONED __attribute__((flatten))
#define AD_HAS_AVX512 false
#endif

#if defined(__x86_64__)
#define AD_AVX2 __attribute__((flatten, noinline, target("avx2,fma")))
#define AD_STOPS_AT_AVX2 (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && !__builtin_cpu_supports("avx512f"))
#else
#define AD_AVX2
#define AD_STOPS_AT_AVX2 false
#endif

namespace ad {

// Workers sleep between jobs: BLAS has threads of its own, and needs the cores then.
class Pool {
 public:
  int threads = 1;

  // Calls task(0) to task(count - 1), in any order, on the workers and on this thread.
  void run(long count, const std::function<void(long)>& task) {
    std::unique_lock<std::mutex> alone(caller_, std::try_to_lock);
    if (!alone || getpid() != process_) {  // a forked child has no workers
      for (long i = 0; i < count; ++i) task(i);
      return;
    }
    for (; workers_ < threads - 1; ++workers_) std::thread([this] { serve(); }).detach();
    std::unique_lock<std::mutex> lock(mutex_);
    task_ = &task, next_ = 0, count_ = unfinished_ = count;
    work_.notify_all();
    drain(lock);
    finished_.wait(lock, [this] { return unfinished_ == 0; });
  }

 private:
  void serve() {
    std::unique_lock<std::mutex> lock(mutex_);
    for (;;) {
      work_.wait(lock, [this] { return next_ < count_; });
      drain(lock);
    }
  }

  void drain(std::unique_lock<std::mutex>& lock) {
    while (next_ < count_) {
      const long index = next_++;
      lock.unlock();
      (*task_)(index);
      lock.lock();
      if (--unfinished_ == 0) finished_.notify_one();
    }
  }

  const pid_t process_ = getpid();
  std::mutex caller_, mutex_;
  std::condition_variable work_, finished_;
  const std::function<void(long)>* task_ = nullptr;
  long next_ = 0, count_ = 0, unfinished_ = 0;
  int workers_ = 0;
};

inline Pool& pool = *new Pool;  // never destroyed: its workers outlive main

template <class Body>
AD_CLONED void run_range(const Body& body, long begin, long end) {
  body(begin, end);
}

// Calls body(begin, end) over [0, count), where one item touches about `cost` elements. No result
// may depend on how the range is cut, so that the number of threads changes no bit.
template <class Body>
void parallel_for(long count, long cost, const Body& body) {
  constexpr long worthwhile = 1 << 16;
  const long pieces = std::min({count, count * cost / worthwhile, 4L * pool.threads});
  if (pool.threads == 1 || pieces < 2) return run_range(body, 0, count);
  pool.run(pieces, [&](long i) { run_range(body, count * i / pieces, count * (i + 1) / pieces); });
}

// Calls each(i) for i in [0, count), vectorised.
template <class Each>
void parallel_elements(long count, const Each& each) {
  constexpr long block = 1024;
  parallel_for((count + block - 1) / block, block, [&](long begin, long end) {
    const Each local = each;  // a copy that no store can alias
    const long stop = std::min(end * block, count);
#pragma omp simd
    for (long i = begin * block; i < stop; ++i) local(i);
  });
}

}  // namespace ad
