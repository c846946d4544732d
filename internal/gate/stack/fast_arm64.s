//go:build gc && !purego

#include "go_asm.h"
#include "textflag.h"

// A goroutine's descriptor begins with the bounds of its stack; cgo relies on that too.

TEXT ·walk(SB), NOSPLIT|NOFRAME, $0-16
	MOVD pcs+0(FP), R0
	MOVD 0(g), R1
	MOVD 8(g), R2
	SUB  $16, R2
	MOVD R29, R3
	MOVD $0, R4
next:
	CMP  R1, R3
	BLO  done
	CMP  R2, R3
	BHI  done
	MOVD 8(R3), R5
	MOVD R5, (R0)(R4<<3)
	MOVD 0(R3), R3
	ADD  $1, R4
	CMP  $const_depth, R4
	BLT  next
done:
	MOVD R4, ret+8(FP)
	RET

TEXT ·descriptorWord(SB), NOSPLIT|NOFRAME, $0-16
	MOVD i+0(FP), R0
	MOVD (g)(R0<<3), R0
	MOVD R0, ret+8(FP)
	RET
