//go:build gc && !purego

#include "go_asm.h"
#include "textflag.h"

// A goroutine's descriptor begins with the bounds of its stack; cgo relies on that too.

TEXT ·walk(SB), NOSPLIT|NOFRAME, $0-16
	MOVQ pcs+0(FP), DI
	MOVQ (TLS), AX
	MOVQ 0(AX), R8
	MOVQ 8(AX), R9
	SUBQ $16, R9
	MOVQ BP, SI
	XORQ CX, CX
next:
	CMPQ SI, R8
	JCS  done
	CMPQ SI, R9
	JHI  done
	MOVQ 8(SI), AX
	MOVQ AX, (DI)(CX*8)
	MOVQ 0(SI), SI
	INCQ CX
	CMPQ CX, $const_depth
	JLT  next
done:
	MOVQ CX, ret+8(FP)
	RET

TEXT ·descriptorWord(SB), NOSPLIT|NOFRAME, $0-16
	MOVQ i+0(FP), CX
	MOVQ (TLS), AX
	MOVQ (AX)(CX*8), AX
	MOVQ AX, ret+8(FP)
	RET
