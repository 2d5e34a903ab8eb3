#include "bindings/record_stream.h"

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>

namespace bn::python {
namespace {

// These have the sizes of torch's classes. One of a DataPtr's first three words is its deleter.
struct DataPtr {
  uintptr_t words[3], device;
};
struct Stream {
  int64_t device, id;
};
struct Allocator {
  uintptr_t* methods;
};

constexpr int kHeader = 2;  // words in a table before its first method
uintptr_t usual_deleter, other_deleter;
std::atomic<int64_t> mended;
void (*original)(Allocator*, const DataPtr&, Stream);

void record_any_stream(Allocator* allocator, const DataPtr& given, Stream stream) {
  DataPtr recognisable = given;
  for (uintptr_t& word : recognisable.words) {
    if (word == other_deleter) {
      word = usual_deleter;
      ++mended;
    }
  }
  original(allocator, recognisable, stream);
}

// Whether the loader made this page of a library read-only, once it had relocated it.
int made_read_only(dl_phdr_info* library, size_t, void* page) {
  const auto covers = [&](const ElfW(Phdr) & part) {
    const uintptr_t start = library->dlpi_addr + part.p_vaddr;
    const uintptr_t last_byte = uintptr_t(page) + sysconf(_SC_PAGESIZE) - 1;
    return part.p_type == PT_GNU_RELRO && start <= last_byte && last_byte < start + part.p_memsz;
  };
  return std::any_of(library->dlpi_phdr, library->dlpi_phdr + library->dlpi_phnum, covers);
}

}  // namespace

int64_t records_mended() { return mended; }

bool mend_record_stream(uintptr_t variable, uintptr_t table, uintptr_t record_stream,
                        uintptr_t raw_deleter, uintptr_t copy_on_write_deleter) {
  if (original) return true;
  Dl_info unused;
  void* symbol = nullptr;
  if (!dladdr1(reinterpret_cast<void*>(table), &unused, &symbol, RTLD_DL_SYMENT) || !symbol) {
    return false;
  }
  const uintptr_t* const start = reinterpret_cast<const uintptr_t*>(table);
  const uintptr_t* const end = start + static_cast<ElfW(Sym)*>(symbol)->st_size / sizeof *start;
  const uintptr_t *const known = start + kHeader,
                         *const of_record = std::find(start, end, record_stream),
                         *const of_deleter = std::find(start, end, raw_deleter);
  if (of_record == end || of_deleter == end) return false;

  Allocator* const allocator = *reinterpret_cast<Allocator**>(variable);
  uintptr_t* const methods = allocator->methods;
  usual_deleter =
      reinterpret_cast<uintptr_t (*)(Allocator*)>(methods[of_deleter - known])(allocator);
  other_deleter = copy_on_write_deleter;
  // The table's length is unknown, so it cannot be copied. The one entry is replaced where it is.
  uintptr_t* const entry = methods + (of_record - known);
  const uintptr_t page_bytes = sysconf(_SC_PAGESIZE);
  void* const page = reinterpret_cast<void*>(uintptr_t(entry) / page_bytes * page_bytes);
  if (mprotect(page, page_bytes, PROT_READ | PROT_WRITE)) return false;
  original = reinterpret_cast<decltype(original)>(*entry);
  __atomic_store_n(entry, reinterpret_cast<uintptr_t>(record_any_stream), __ATOMIC_RELEASE);
  if (dl_iterate_phdr(made_read_only, page)) mprotect(page, page_bytes, PROT_READ);
  return true;
}

}  // namespace bn::python
