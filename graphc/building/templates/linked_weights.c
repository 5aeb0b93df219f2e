// Links the weights in. The assembler looks for their file in the folders of the compiler's -I flags.

#define TEXT(x) #x
#define LABEL(prefix) TEXT(prefix) "${name}_weights"

#if defined(__APPLE__)
#define SECTION ".const"
#elif defined(_WIN32)
#define SECTION ".section .rdata, \"dr\""
#else
#define SECTION ".section .rodata"
#endif

__asm__(SECTION "\n.balign 64\n.globl " LABEL(__USER_LABEL_PREFIX__) "\n" LABEL(__USER_LABEL_PREFIX__) ":\n"
        ".incbin \"${name}.weights\"\n.text");
