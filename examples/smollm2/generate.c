// Answers a question with SmolLM2, from the library that build.py has written:
//
//   cc -O2 -Iout examples/smollm2/generate.c out/libllama.a -pthread -o out/generate
//   cd out && ./generate "Why is the sky blue?" 200

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "llama.h"

enum { WORDS = LLAMA_LOGITS_ELEMENTS, CONTEXT = 1024, TURN_STARTS = 1, TURN_ENDS = 2 };
static char vocabulary[1 << 20], *texts[WORDS];
static int64_t tokens[CONTEXT], count;
static float logits[WORDS];

static int word_for(const char *text, size_t length) {
  for (int word = TURN_ENDS + 1; word < WORDS; word++)
    if (!strncmp(text, texts[word], length) && !texts[word][length]) return word;
  return WORDS;
}

// Adds a text's tokens: from its bytes on, it joins the two neighbours that make the earliest word of the vocabulary.
static void add_text(const char *text) {
  size_t starts[CONTEXT + 1], pieces = strnlen(text, CONTEXT / 2);
  for (size_t i = 0; i <= pieces; i++) starts[i] = i;
  for (;; pieces--) {
    int best = WORDS, at = 0;
    for (size_t i = 0; i + 1 < pieces; i++) {
      const int word = word_for(text + starts[i], starts[i + 2] - starts[i]);
      if (word < best) best = word, at = i + 1;
    }
    if (best == WORDS) break;
    memmove(starts + at, starts + at + 1, (pieces - at) * sizeof *starts);
  }
  for (size_t i = 0; i < pieces; i++) tokens[count++] = word_for(text + starts[i], starts[i + 1] - starts[i]);
}

int main(int arguments, char **given) {
  FILE *file = fopen("vocabulary", "rb");
  if (!file || !fread(vocabulary, 1, sizeof vocabulary - 1, file)) return perror("vocabulary"), 1;
  for (char *text = vocabulary, **next = texts; next < texts + WORDS; text += strlen(text) + 1) *next++ = text;
  llama *model = llama_open("llama.weights", 0);
  if (!model) return fprintf(stderr, "%s\n", llama_open_error()), 1;

  tokens[count++] = TURN_STARTS, add_text("user\n"), add_text(arguments > 1 ? given[1] : "Why is the sky blue?");
  tokens[count++] = TURN_ENDS, add_text("\n"), tokens[count++] = TURN_STARTS, add_text("assistant\n");
  const int64_t end = count + (arguments > 2 ? atoi(given[2]) : 200);
  for (int64_t seen = 0; count < end && count < CONTEXT;) {
    const int64_t length = count - seen < LLAMA_T_BOUND ? count - seen : LLAMA_T_BOUND;
    llama_set_start(model, seen);  // the library's cache holds the keys of the tokens before
    if (llama_run(model, length, tokens + seen, logits)) return fprintf(stderr, "%s\n", llama_error(model)), 1;
    if ((seen += length) < count) continue;
    int best = 0;
    for (int word = 1; word < WORDS; word++) best = logits[word] > logits[best] ? word : best;
    if (best == TURN_ENDS) break;
    tokens[count++] = best;
    fputs(texts[best], stdout), fflush(stdout);
  }
  puts("");
  llama_close(model);
}
