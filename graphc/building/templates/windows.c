// Memory, files and threads on Windows, with the functions of the other systems.

#define WIN32_LEAN_AND_MEAN
#include <string.h>
#include <windows.h>

typedef HANDLE Thread;
typedef DWORD ThreadResult;
typedef struct {
  SRWLOCK lock;
  CONDITION_VARIABLE condition;
} Signal;
typedef HANDLE File;

static const char *system_problem(void) {
  static _Thread_local char text[200];
  const DWORD flags = FORMAT_MESSAGE_FROM_SYSTEM | FORMAT_MESSAGE_IGNORE_INSERTS | FORMAT_MESSAGE_MAX_WIDTH_MASK;
  return FormatMessageA(flags, 0, GetLastError(), 0, text, sizeof text, 0) ? text : "the system gives no cause";
}

static void *allocate(size_t bytes) { return VirtualAlloc(0, bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE); }
static void release(void *memory, size_t bytes) { VirtualFree(memory, 0, MEM_RELEASE); }

static const char *map_file(const char *path, long long *bytes) {
  const File file = CreateFileA(path, GENERIC_READ, FILE_SHARE_READ | FILE_SHARE_DELETE, 0, OPEN_EXISTING, 0, 0);
  if (file == INVALID_HANDLE_VALUE) return 0;
  LARGE_INTEGER size;
  *bytes = GetFileSizeEx(file, &size) ? size.QuadPart : -1;
  const HANDLE mapping = *bytes > 0 ? CreateFileMappingA(file, 0, PAGE_READONLY, 0, 0, 0) : 0;
  const char *start = mapping ? MapViewOfFile(mapping, FILE_MAP_READ, 0, 0, 0) : *bytes ? 0 : "";
  const DWORD cause = GetLastError();
  if (mapping) CloseHandle(mapping);
  CloseHandle(file);
  SetLastError(cause);
  return start;
}

static void unmap_file(const char *start, long long bytes) {
  if (bytes) UnmapViewOfFile(start);
}

// Unlocking pages that are not locked takes them out of the working set.
static void forget_pages(const char *start, long long bytes) { VirtualUnlock((void *)start, bytes); }

static inline long long process_number(void) { return GetCurrentProcessId(); }

static inline int create_file(const char *path, File *file) {
  return (*file = CreateFileA(path, GENERIC_WRITE, 0, 0, CREATE_NEW, 0, 0)) != INVALID_HANDLE_VALUE;
}

static inline int write_file(File file, const char *from, long long bytes) {
  for (DWORD count; bytes; from += count, bytes -= count)
    if (!WriteFile(file, from, (DWORD)bytes, &count, 0)) return 0;
  return 1;
}

static inline int sync_file(File file) { return FlushFileBuffers(file); }
static inline int close_file(File file) { return CloseHandle(file); }
static inline int rename_file(const char *from, const char *to) { return MoveFileExA(from, to, MOVEFILE_REPLACE_EXISTING); }
static inline void remove_file(const char *path) { DeleteFileA(path); }
static inline int was_missing(void) { return GetLastError() == ERROR_FILE_NOT_FOUND; }

static int core_count(void) {
  SYSTEM_INFO info;
  GetSystemInfo(&info);
  return info.dwNumberOfProcessors;
}

static int start_thread(Thread *thread, ThreadResult (*work)(void *), void *argument) {
  return (*thread = CreateThread(0, 0, work, argument, 0, 0)) != 0;
}

static void join_thread(Thread thread) { WaitForSingleObject(thread, INFINITE), CloseHandle(thread); }
static void yield_core(void) { SwitchToThread(); }

static void make_signal(Signal *signal) { InitializeSRWLock(&signal->lock), InitializeConditionVariable(&signal->condition); }
static void end_signal(Signal *signal) {}

static void sleep_while_zero(Signal *signal, long long *word) {
  AcquireSRWLockExclusive(&signal->lock);
  while (!__atomic_load_n(word, __ATOMIC_SEQ_CST)) SleepConditionVariableSRW(&signal->condition, &signal->lock, INFINITE, 0);
  ReleaseSRWLockExclusive(&signal->lock);
}

static void wake_all(Signal *signal) {
  AcquireSRWLockExclusive(&signal->lock);
  ReleaseSRWLockExclusive(&signal->lock);
  WakeAllConditionVariable(&signal->condition);
}
